# The programs use the public API and common/base, which the static library carries.
pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)

add_library(rkv_tools STATIC shared/lines.c shared/options.c shared/progress.c shared/words.c)
target_link_libraries(rkv_tools PUBLIC rdmakv_static)

add_executable(kvctl
    kvctl/answer.c
    kvctl/base64.c
    kvctl/commands.c
    kvctl/dump.c
    kvctl/key_commands.c
    kvctl/line_mode.c
    kvctl/load.c
    kvctl/main.c
    kvctl/output_file.c
    kvctl/record.c
    kvctl/scan_commands.c
    kvctl/server_commands.c
)
target_link_libraries(kvctl PRIVATE rkv_tools PkgConfig::jansson)
