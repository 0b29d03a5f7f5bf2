pkg_check_modules(lmdb REQUIRED IMPORTED_TARGET GLOBAL lmdb)

add_library(rkv_disk STATIC
    append.c
    backlog.c
    backup.c
    blob.c
    check.c
    checkpoint.c
    commit.c
    copies.c
    directory.c
    disk.c
    files.c
    fold.c
    guard.c
    jobs.c
    log.c
    pages.c
    read.c
    replay.c
    slots.c
    stats.c
    stored.c
    table.c
    thread.c
    tree.c
    upkeep.c
    writer.c
)
target_link_libraries(rkv_disk PUBLIC rkv_report PkgConfig::lmdb PkgConfig::uring)
