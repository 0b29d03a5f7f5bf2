/* Registered memory, and the slices of it that work requests and peers name. */
#ifndef RKV_COMMON_VERBS_REGION_H
#define RKV_COMMON_VERBS_REGION_H

#include "common/format/wire.h"
#include "common/verbs/domain.h"

/* What the adapter may do to a region, besides reading it for a send. */
enum rkv_region_use {
    RKV_REGION_MESSAGES, /* receive into it */
    RKV_REGION_LANDING,  /* land READs in it */
    RKV_REGION_EXPOSED,  /* answer peers' READs from it, and never write it */
    RKV_REGION_ARENA,    /* answer peers' READs from it, and fill the receives posted on it */
};

struct rkv_region {
    struct ibv_mr *mr;
    uint8_t *memory;
    size_t bytes;
    size_t carved_bytes;
    bool owned;
};

struct rkv_slice {
    uint8_t *memory;
    size_t bytes;
    uint32_t lkey, rkey;
};

/* Whole zeroed pages of its own, which a forked child does not inherit. */
enum rkv_status rkv_region_allocate(struct rkv_domain *domain, size_t bytes,
                                    enum rkv_region_use use, struct rkv_region **region,
                                    struct rkv_error *error);

/* The memory stays the caller's, and must outlive the region. */
enum rkv_status rkv_region_borrow(struct rkv_domain *domain, void *memory, size_t bytes,
                                  enum rkv_region_use use, struct rkv_region **region,
                                  struct rkv_error *error);

/* Revokes the keys before it frees anything, so work that still names the region fails instead of
 * touching reused memory. Accepts NULL. */
void rkv_region_close(struct rkv_region *region);
void rkv_region_abandon(struct rkv_region *region);

struct rkv_slice rkv_region_whole(const struct rkv_region *region);

/* Takes the next `bytes` at an address that is a multiple of `alignment`, if they fit. */
bool rkv_region_carve(struct rkv_region *region, size_t bytes, size_t alignment,
                      struct rkv_slice *slice);

/* The rkey admits a peer to the whole region, not only to the slice. */
static inline struct rkv_token rkv_slice_token(struct rkv_slice slice)
{
    return (struct rkv_token){
        .address = (uintptr_t)slice.memory, .bytes = slice.bytes, .rkey = slice.rkey};
}

#endif
