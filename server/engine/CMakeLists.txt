add_library(rkv_engine STATIC
    authority.c bins.c budget.c commit.c disk_evict.c engine.c find.c handover.c janitor.c prepare.c
    prefix.c
    read.c request.c scan.c snapshot.c census.c sweep.c transact.c transaction.c upload.c warm.c
    write.c edit.c watched.c events.c hot_list.c hot_load.c hot_save.c pinning.c
)
target_link_libraries(rkv_engine PUBLIC rkv_cache rkv_disk rkv_report rkv_common)
