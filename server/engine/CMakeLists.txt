set(sources
    authority.c handover.c hold.c keys.c record.c store.c
    janitor/budget.c janitor/janitor.c janitor/warm.c
    memory/arena.c memory/arena_write.c memory/heap.c memory/huge_pages.c memory/index.c
    memory/pager.c
    reclaim/compact.c reclaim/evict.c reclaim/expire.c reclaim/reclaim.c
    requests/flush.c requests/load.c requests/read.c requests/request.c requests/scan.c
    requests/peek.c requests/upload.c requests/write.c
    transaction/commit.c transaction/observer.c transaction/prepare.c transaction/snapshot.c
    transaction/transaction.c
)
add_library(rkv_engine STATIC ${sources})
target_link_libraries(rkv_engine PUBLIC rkv_disk rkv_report rkv_common)
