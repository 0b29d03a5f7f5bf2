# The programs that the black-box tests drive.
pkg_check_modules(seccomp REQUIRED IMPORTED_TARGET libseccomp)

add_executable(puppet drivers/puppet.c drivers/puppet_load.c)
target_link_libraries(puppet PRIVATE rdmakv_static)

add_executable(deny_io_uring drivers/deny_io_uring.c)
target_link_libraries(deny_io_uring PRIVATE rkv_common PkgConfig::seccomp)
