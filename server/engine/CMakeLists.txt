add_library(rkv_engine STATIC
    authority.c bins.c budget.c census.c commit.c disk_evict.c edit.c engine.c events.c find.c
    handover.c hash.c hot_list.c hot_load.c hot_save.c janitor.c namespaces.c pinning.c prefix.c
    prepare.c read.c request.c scan.c snapshot.c sweep.c transact.c transaction.c upload.c warm.c
    watched.c write.c
    discard.c hot_share.c wanted.c wanted_load.c
)
target_sources(rkv_engine PRIVATE copies.c)
target_link_libraries(rkv_engine PUBLIC rkv_cache rkv_disk rkv_report rkv_common)
