/* The clients, and the checks of what they see. They are everywhere: they write to every server
 * that will take a write, and after each event they read every key that a server would answer for,
 * or that a read lease lets them fetch from its arena. No read may give a value older than one that
 * has been acknowledged or read before. One from a replica may, but by no more than a lease. */
#ifndef RKV_TESTS_SIMULATOR_CLIENTS_H
#define RKV_TESTS_SIMULATOR_CLIENTS_H

#include "tests/unit/simulator/world.h"

void clients_begin(void);
void clients_run(void);
void clients_read(struct server *server);

void clients_note_stored(const struct server *server, const struct record *record);
void clients_note_acknowledged(const struct server *server, const struct record *record);

/* Every directory that etcd would let take over must have every acknowledged write. */
void clients_check_copies(void);

/* `failover --force` is about to begin this term, so its shard may lose writes until it serves. */
void clients_forgive(const struct rkv_replica_group *group);

/* From now on they write every key, all the time. The second ends that, and gives the longest that
 * any key went with no acknowledgement. */
void clients_start_timing(void);
uint64_t clients_longest_pause_ns(void);

#endif
