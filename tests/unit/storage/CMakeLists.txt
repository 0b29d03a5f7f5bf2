# The simulator goes under LMDB's system calls too, which takes its static library.
find_library(lmdb_archive NAMES liblmdb.a REQUIRED)
add_library(rkv_disk_rig OBJECT model.c rig.c simulator.c trace.c)
target_link_libraries(rkv_disk_rig PUBLIC
    -Wl,--whole-archive ${lmdb_archive} -Wl,--no-whole-archive rkv_disk PkgConfig::cmocka)
foreach(call clock_gettime fallocate fdatasync fstatvfs fsync ftruncate inotify_init1
             io_uring_queue_init io_uring_submit mkdir openat pwrite renameat unlinkat writev)
    target_link_options(rkv_disk_rig PUBLIC -Wl,--wrap=${call})
endforeach()

foreach(suite commit copies damage directory jobs lanes migration model power repair space transaction)
    rkv_test(disk_${suite}_test LABEL native SOURCES ${suite}_test.c LIBRARIES rkv_disk_rig)
endforeach()
# Over a thousand recoveries, which a sanitizer on a busy machine makes slow.
set_tests_properties(disk_power_test PROPERTIES TIMEOUT 1200)
target_compile_definitions(rkv_disk_rig PUBLIC RKV_FIXTURES="${PROJECT_SOURCE_DIR}/tests/support/fixtures")

add_executable(make_fixture ${PROJECT_SOURCE_DIR}/tests/support/fixtures/make_directory.c)
target_link_libraries(make_fixture PRIVATE rkv_disk_rig)

# With `pattern` replaced in one real source file, the suite's tests that match `filter` must report
# a loss.
function(disk_mutant name suite filter source pattern replacement)
    set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name})
    rkv_patch(server/storage/${source} "${pattern}" "${replacement}" ${folder})
    rkv_test(disk_mutant_${name} LABEL native SOURCES ${suite}_test.c ${folder}/server/storage/${source}
             LIBRARIES rkv_disk_rig)
    set_tests_properties(disk_mutant_${name} PROPERTIES
        ENVIRONMENT "RKV_SEED=1;RKV_ROUNDS=3;RKV_ONLY=${filter}"
        PASS_REGULAR_EXPRESSION "the power cut at step [0-9]+ (lost|left)")
endfunction()

disk_mutant(no_log_sync power * files.c "O_RDWR [|] O_DSYNC" "O_RDWR")
disk_mutant(no_blob_sync power * blob.c "rkv_segment_sync[(]place->segment, error[)]"
            "rkv_health_check(blobs->disk->health, error)")
disk_mutant(no_async_blob_sync power async* log_writer.c "rkv_blobs_sync[(]disk->blobs[)]" "RKV_OK")
disk_mutant(no_segment_name_sync power * segment.c "rkv_folder_sync[(]made.folder[)]" "0")
disk_mutant(no_lmdb_sync power * tree.c "MDB_NOTLS [|]" "MDB_NOTLS | MDB_NOSYNC |")
disk_mutant(no_manifest_sync power * manifest.c "rkv_file_sync[(]fd[)]" "0")
disk_mutant(no_collector_sync power * packer.c "spool->packer, true" "spool->packer, false")
disk_mutant(no_sync_after_kill power * store.c "segment->is_log [?]" "false ?")
disk_mutant(no_migration_sync migration * packer.c "spool->packer, true" "spool->packer, false")
