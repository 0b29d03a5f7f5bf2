pkg_check_modules(lmdb REQUIRED IMPORTED_TARGET GLOBAL lmdb)
# LMDB 1.0, whose previews are numbered from 0.9.70, lays its file out differently.
if(lmdb_VERSION VERSION_GREATER_EQUAL 0.9.70)
    message(FATAL_ERROR "This is LMDB ${lmdb_VERSION}, but data directories have the file format of "
                        "LMDB 0.9. Install that, and put its lmdb.pc first in PKG_CONFIG_PATH.")
endif()

add_library(rkv_disk STATIC
    append.c
    archive.c
    backlog.c
    backup.c
    blob.c
    builder.c
    checkpoint.c
    checkpointer.c
    collector.c
    directory.c
    extent.c
    files.c
    get.c
    guard.c
    health.c hints.c
    io.c
    jobs.c
    lanes.c
    log.c
    log_io.c
    log_writer.c
    maintenance.c
    manifest.c
    memtable.c
    open.c
    packer.c
    pages.c
    read.c
    record.c
    replay.c
    resolve.c
    scan.c
    segment.c
    settle.c
    slots.c
    space.c
    stats.c
    store.c
    stored.c
    stream.c
    tree.c
    tree_edit.c
    walk.c
    offline/check.c
    offline/format_1.c
    offline/format_2.c
    offline/mapped.c
    offline/migrate.c
    offline/repair.c
    offline/source.c
)
target_link_libraries(rkv_disk PUBLIC rkv_report PkgConfig::lmdb PkgConfig::uring PkgConfig::sodium)
