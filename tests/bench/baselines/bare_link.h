/* The floor for a GET and a PUT over RDMA, on plain verbs with none of the product's code. Both
 * sides wait as the product does: they poll for `spin_us`, and then sleep on a completion channel.
 * The waits have no deadlines, and the process's exit frees everything. */
#ifndef RKV_BENCH_BARE_LINK_H
#define RKV_BENCH_BARE_LINK_H

#include <stdint.h>

#define RKV_BARE_CHAIN_MAX 32

struct rkv_bare_link;

/* Takes one client, and answers each of its sends. */
_Noreturn void rkv_bare_serve(const char *address, const char *port, uint64_t spin_us);

struct rkv_bare_link *rkv_bare_connect(const char *address, const char *port, uint64_t spin_us);

/* Posts that many READs with one doorbell, and waits for the last. */
void rkv_bare_read(struct rkv_bare_link *link, unsigned count);

/* One send and its answer. Call rkv_bare_post_receive() before the next. */
void rkv_bare_echo(struct rkv_bare_link *link);
void rkv_bare_post_receive(const struct rkv_bare_link *link);

#endif
