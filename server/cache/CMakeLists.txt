add_library(rkv_cache STATIC
    arena.c arena_write.c cache.c compact.c evict.c expiry.c gather.c ghosts.c heap.c history.c
    huge_pages.c index.c pager.c peek.c pin.c pinned_keys.c quotas.c reclaim.c record.c segments.c
)
target_link_libraries(rkv_cache PUBLIC rkv_report rkv_common)
