/* Where in the arena records are due to expire: a tree of earliest times, whose leaves each stand
 * for 2 KiB. So finding an expired record costs a look at its neighbours, whatever the mix of TTLs,
 * and a record that is overwritten leaves nothing to clean up. Any thread may make these calls. */
#ifndef RKV_SERVER_EXPIRY_H
#define RKV_SERVER_EXPIRY_H

#include <stdbool.h>
#include <stdint.h>

#define RKV_EXPIRY_LEAF_BYTES 2048

struct rkv_expiry;

uint64_t rkv_expiry_table_bytes(uint64_t arena_bytes);

/* The tree is all in `table`, which outlives it, and is empty if that is zeroed. NULL if there is
 * no table or no memory. */
struct rkv_expiry *rkv_expiry_open(uint64_t arena_bytes, _Atomic uint64_t *table);
void rkv_expiry_close(struct rkv_expiry *expiry);

/* After the record has been marked. */
void rkv_expiry_note(struct rkv_expiry *expiry, uint64_t location, uint64_t expiry_ms);

/* No record is due before this; 0 if none expires. */
uint64_t rkv_expiry_first_ms(const struct rkv_expiry *expiry);

struct rkv_expiry_sweep {
    uint64_t now_ms;
    unsigned leaves; /* the most that it may still visit */
    /* The leaf at `start` is forgotten. The caller must look at the records that start there, and
     * note those that stay. */
    void (*visit)(struct rkv_expiry_sweep *sweep, uint64_t start);
};

/* Visits leaves that are due. */
void rkv_expiry_sweep(struct rkv_expiry *expiry, struct rkv_expiry_sweep *sweep);

#endif
