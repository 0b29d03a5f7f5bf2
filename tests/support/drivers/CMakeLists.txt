# The programs that the black-box tests drive.
pkg_check_modules(seccomp REQUIRED IMPORTED_TARGET libseccomp)

add_executable(puppet puppet.c puppet_load.c)
target_link_libraries(puppet PRIVATE rdmakv_static)

add_executable(deny_io_uring deny_io_uring.c)
target_link_libraries(deny_io_uring PRIVATE rkv_common PkgConfig::seccomp)

add_executable(fail_assertion fail_assertion.c)
target_link_libraries(fail_assertion PRIVATE rkv_report rkv_common)

# A kvserver in which `source` stands between the server and one function of the C library.
function(rkv_wrapped_server name source call)
    add_executable(${name} ${PROJECT_SOURCE_DIR}/server/main.c ${source})
    target_link_libraries(${name} PRIVATE rkv_server rkv_common)
    target_link_options(${name} PRIVATE LINKER:--wrap=${call})
endfunction()

rkv_wrapped_server(kvserver_with_a_full_socket full_socket.c send)
rkv_wrapped_server(kvserver_with_short_sleeps short_sleeps.c nanosleep)

# The puppet again, on a client library that believes every read lease to last.
set(mutant puppet_without_lease_check)
rkv_mutate(client/node/lease.h "check: lease" ${CMAKE_CURRENT_BINARY_DIR}/mutant)
get_target_property(sources rkv_client SOURCES)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/client/)
add_executable(${mutant} puppet.c puppet_load.c ${sources})
target_include_directories(${mutant} BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/mutant)
target_compile_options(${mutant} PRIVATE -O0 -Wno-unused-parameter)
target_link_libraries(${mutant} PRIVATE rkv_reader rkv_common)
set_target_properties(${mutant} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
