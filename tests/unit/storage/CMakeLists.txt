# The simulator goes under LMDB's system calls too, which takes its static library.
find_library(lmdb_archive NAMES liblmdb.a REQUIRED)
add_library(rkv_disk_rig OBJECT model.c rig.c simulator.c trace.c)
target_link_libraries(rkv_disk_rig PUBLIC
    -Wl,--whole-archive ${lmdb_archive} -Wl,--no-whole-archive rkv_disk PkgConfig::cmocka)
foreach(call clock_gettime fallocate fdatasync fsync ftruncate io_uring_queue_init io_uring_submit
             mkdir openat pwrite renameat unlinkat writev)
    target_link_options(rkv_disk_rig PUBLIC -Wl,--wrap=${call})
endforeach()

foreach(suite commit copies damage directory lanes model power space transaction)
    rkv_test(disk_${suite}_test LABEL native SOURCES ${suite}_test.c LIBRARIES rkv_disk_rig)
endforeach()
# Over a thousand recoveries, which a sanitizer on a busy machine makes slow.
set_tests_properties(disk_power_test PROPERTIES TIMEOUT 1200)
target_compile_definitions(disk_directory_test PRIVATE
    RKV_FIXTURES="${PROJECT_SOURCE_DIR}/tests/support/fixtures")

add_executable(make_fixture ${PROJECT_SOURCE_DIR}/tests/support/fixtures/make_directory.c)
target_link_libraries(make_fixture PRIVATE rkv_disk_rig)

# The power test, with `pattern` replaced in one real source file, must report a loss.
function(disk_mutant name source pattern replacement)
    set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name})
    rkv_patch(server/storage/${source} "${pattern}" "${replacement}" ${folder})
    rkv_test(disk_mutant_${name} LABEL native SOURCES power_test.c ${folder}/server/storage/${source}
             LIBRARIES rkv_disk_rig)
    set_tests_properties(disk_mutant_${name} PROPERTIES
        ENVIRONMENT "RKV_SEED=1;RKV_ROUNDS=1"
        PASS_REGULAR_EXPRESSION "the power cut at step [0-9]+ (lost|left)")
endfunction()

disk_mutant(no_log_sync files.c "O_RDWR [|] O_DSYNC" "O_RDWR")
disk_mutant(no_blob_sync blob.c "rkv_file_sync[(]fd[)]" "0")
disk_mutant(no_blob_name_sync blob.c "rkv_folder_sync[(]folder[)]" "0")
disk_mutant(no_lmdb_sync tree.c "MDB_NOTLS [|]" "MDB_NOTLS | MDB_NOSYNC |")
