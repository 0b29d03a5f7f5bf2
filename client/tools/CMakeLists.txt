# The programs use the public API and common/base, which the static library carries.
# Only kvctl goes deeper.
pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(hiredis REQUIRED IMPORTED_TARGET hiredis)

add_library(rkv_tools STATIC
    shared/connect.c
    shared/environment.c
    shared/file_kinds.c
    shared/json_line.c
    shared/lines.c
    shared/misread.c
    shared/options.c
    shared/progress.c
    shared/words.c
)
target_link_libraries(rkv_tools PUBLIC rdmakv_static PkgConfig::jansson)

add_executable(kvctl
    kvctl/answer.c
    kvctl/cluster/backup.c
    kvctl/cluster/cluster.c
    kvctl/cluster/probe.c
    kvctl/cluster/report.c
    kvctl/commands.c
    kvctl/connect.c
    kvctl/control_commands.c
    kvctl/doctor/cluster.c
    kvctl/doctor/doctor.c
    kvctl/doctor/machine.c
    kvctl/doctor/network.c
    kvctl/doctor/reads.c
    kvctl/doctor/report.c
    kvctl/doctor/self.c
    kvctl/doctor/server.c
    kvctl/dump.c
    kvctl/hash_commands.c
    kvctl/import/address.c
    kvctl/import/fetch.c
    kvctl/import/file.c
    kvctl/import/import.c
    kvctl/import/keys.c
    kvctl/import/link.c
    kvctl/import/live.c
    kvctl/import/mirror.c
    kvctl/import/notices.c
    kvctl/import/report.c
    kvctl/import/source.c
    kvctl/import/tally.c
    kvctl/import/target.c
    kvctl/key_commands.c
    kvctl/line_mode.c
    kvctl/load.c
    kvctl/main.c
    kvctl/namespace_command.c
    kvctl/options.c
    kvctl/output_file.c
    kvctl/prefix_command.c
    kvctl/record.c
    kvctl/scan_commands.c
    kvctl/server_commands.c
    kvctl/top/screen.c
    kvctl/top/top.c
    kvctl/top/view.c
    kvctl/watch.c
)
target_link_libraries(kvctl PRIVATE rkv_tools rkv_rdb PkgConfig::hiredis PkgConfig::sodium
                                    PkgConfig::verbs)

# The benchmarks' baselines draw keys and count latencies with the same code as kvbench.
add_library(rkv_load STATIC kvbench/generator.c kvbench/histogram.c)
target_link_libraries(rkv_load PUBLIC rkv_tools m)

add_executable(kvbench
    kvbench/batch.c
    kvbench/main.c
    kvbench/replay.c
    kvbench/report.c
    kvbench/run.c
    kvbench/tally.c
    kvbench/trace.c
    kvbench/workload.c
)
target_link_libraries(kvbench PRIVATE rkv_load Threads::Threads)
