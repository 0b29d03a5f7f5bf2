#include "tests/support/strict/read_depth.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

/* A slot holds a key with the depth in place of its low byte. A newer key simply takes the slot of
 * an older one, so a process that is killed leaves nothing to clean up. */
#define SLOTS 65536
#define DEPTH_BITS ((uint64_t)0xff)
#define PSN_BITS 0xffffffU

static _Atomic uint64_t *slots;

/* Tests starve processes of descriptors and memory on purpose, and the layer must not be what
 * fails then. It tries again at the next connection. */
static void map_slots(void)
{
    char name[48];
    (void)snprintf(name, sizeof name, "/strict-verbs-%u", geteuid());
    int fd = shm_open(name, O_RDWR | O_CREAT, 0600);
    if (fd < 0)
        return;
    const off_t bytes = SLOTS * sizeof *slots;
    if (lseek(fd, 0, SEEK_END) == bytes || ftruncate(fd, bytes) == 0) {
        void *memory = mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        if (memory != MAP_FAILED)
            slots = memory;
    }
    strict_must(close(fd) ? errno : 0, "close its table of READ depths");
}

/* Names one direction of a connection, from what both of its ends know. */
static uint64_t key_of(union ibv_gid initiator_gid, uint32_t initiator, uint32_t responder,
                       uint32_t first_psn)
{
    uint64_t parts[] = {initiator_gid.global.subnet_prefix, initiator_gid.global.interface_id,
                        initiator, responder, first_psn & PSN_BITS};
    return XXH64(parts, sizeof parts, 0) & ~DEPTH_BITS;
}

static _Atomic uint64_t *slot_of(uint64_t key)
{
    return &slots[(key >> 8) % SLOTS];
}

void strict_depth_modify(struct strict_qp *pair, const struct ibv_qp_attr *attributes, int mask)
{
    const struct ibv_device_attr *limits = &pair->device->limits;
    const struct ibv_ah_attr *path = &attributes->ah_attr;
    uint32_t number = pair->verbs->qp_num;
    if (mask & IBV_QP_MAX_QP_RD_ATOMIC && attributes->max_rd_atomic > limits->max_qp_init_rd_atom)
        strict_fault("queue pair %u asks for a max_rd_atomic of %u, but max_qp_init_rd_atom is %d",
                     number, attributes->max_rd_atomic, limits->max_qp_init_rd_atom);
    if (mask & IBV_QP_MAX_DEST_RD_ATOMIC && attributes->max_dest_rd_atomic > limits->max_qp_rd_atom)
        strict_fault("queue pair %u asks for a max_dest_rd_atomic of %u, but max_qp_rd_atom is %d",
                     number, attributes->max_dest_rd_atomic, limits->max_qp_rd_atom);

    const int to_receive = IBV_QP_AV | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
    union ibv_gid gid;
    /* With no such GID the device refuses the change itself. */
    bool has_path = (mask & to_receive) == to_receive &&
                    strict_real()->query_gid(pair->verbs->context, path->port_num,
                                             path->grh.sgid_index, &gid) == 0;
    strict_lock();
    if (has_path) {
        pair->gid = gid;
        pair->peer_number = attributes->dest_qp_num;
        uint64_t key = key_of(path->grh.dgid, pair->peer_number, number, attributes->rq_psn);
        if (!slots)
            map_slots();
        if (slots)
            atomic_store(slot_of(key), key | attributes->max_dest_rd_atomic);
    }
    if (mask & IBV_QP_SQ_PSN)
        pair->peer_key = key_of(pair->gid, number, pair->peer_number, attributes->sq_psn);
    if (mask & IBV_QP_MAX_QP_RD_ATOMIC) {
        pair->has_read_depth = true;
        pair->read_depth = attributes->max_rd_atomic;
    }
    strict_unlock();
}

void strict_depth_check_read(const struct strict_qp *pair)
{
    if (!pair->has_read_depth)
        return;
    if (pair->read_depth == 0)
        strict_fault("queue pair %u READs with a max_rd_atomic of 0", pair->verbs->qp_num);
    if (!slots)
        return;
    uint64_t published = atomic_load(slot_of(pair->peer_key));
    unsigned accepted = (unsigned)(published & DEPTH_BITS);
    if ((published & ~DEPTH_BITS) == pair->peer_key && pair->read_depth > accepted)
        strict_fault("queue pair %u READs with a max_rd_atomic of %u, but its peer's "
                     "max_dest_rd_atomic is %u",
                     pair->verbs->qp_num, pair->read_depth, accepted);
}
