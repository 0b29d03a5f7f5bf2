/* A cluster in one thread, on a virtual clock, where every choice comes from one seed.
 *
 * The product's own code makes every decision: the decider with all of server/cluster/member/, the
 * replicas' progress and promises, the authority, and the commands' plans. What that code calls is
 * modelled here: the log and the cache (store.c), the streams between servers (follower.c,
 * source.c), and etcd (etcd.c). There is one key for each of a few slots.
 *
 * Each thread of a server is an actor, which runs in one piece when it is due. */
#ifndef RKV_TESTS_SIMULATOR_WORLD_H
#define RKV_TESTS_SIMULATOR_WORLD_H

#include "server/cluster/admin/plan.h"
#include "server/cluster/decider.h"
#include "server/storage/copies.h"

#define SERVERS 7
#define ETCD SERVERS /* as an end of a path */
#define KEYS RKV_SLOTS
#define LOG_RECORDS 256
#define UNCOMMITTED_MAX 32
#define NEVER UINT64_MAX
#define US ((uint64_t)RKV_NS_PER_US)
#define MS ((uint64_t)RKV_NS_PER_MS)
#define SECONDS ((uint64_t)RKV_NS_PER_S)

/* Clocks run within this of the true rate, so none is 1/32 faster than another. */
#define DRIFT_PPM 15000

enum actor {
    MEMBER,
    FOLLOWER,
    SOURCE,
    LOG_WRITER,
    JANITOR,
    SUPERVISOR,
    ACTORS
};

/* Values count up across the cluster, and 0 is an absent key. */
struct record {
    enum rkv_change_kind kind;
    unsigned key;
    uint32_t value;
    uint64_t version;
    uint32_t values[KEYS]; /* of all keys, after this record */
    bool from_client, awaited;
    unsigned copies_required;
};

/* What outlasts a process. */
struct directory {
    struct record state;
    struct rkv_node_identity identity;
};

struct store {
    struct record log[LOG_RECORDS]; /* a ring. A position counts records; 0 is the start's state. */
    uint64_t appended, synced, committed, watermark, last_version;
    uint64_t unfinished; /* the last position with version 0, where the backlog was emptied */
    bool failed;
    bool discarding;
    bool cached[KEYS];
    uint32_t arena[KEYS];
};

#define UNACKED_MAX 8

/* The replication worker. */
struct follower {
    struct rkv_repl_job next, job;
    struct rkv_repl_report report;
    bool cancelled, stopping, said_stopping, deleted, accepted, pinging;
    struct stream *stream;
    unsigned asks;
    uint64_t retry_ns, back_off_ns, heard_ns, pinged_ns;
    unsigned unacked_count;
    struct {
        uint64_t end, position;
    } unacked[UNACKED_MAX];
};

/* One run of a server. */
struct process {
    struct rkv_decider decider;
    struct store store;
    struct follower follower;

    /* The member's thread. */
    const struct rkv_member_action *action;
    bool alerted;
    uint64_t call; /* counts its calls to etcd */
    enum rkv_status outcome;
    struct rkv_cluster_view answer;
    uint64_t exit_ns; /* 0 until that thread has ended */

    uint64_t trusted_until_ns[KEYS];         /* by the client that holds the longest read lease */
    uint64_t replica_trusted_until_ns[KEYS]; /* likewise, of those that read from replicas */
    int64_t tracked_revision; /* of the last view that its replicas' progress took in */
    int64_t named_revision;   /* of the last cluster config that named it a primary */
    uint32_t named_group;
};

struct server {
    unsigned id;
    char address[16]; /* servers may exchange these while they are down */
    struct directory directory;
    struct process *process;               /* NULL while it is down */
    uint64_t down_ns;                      /* how long it stays so after a clean stop */
    uint64_t clock_ns, clock_set_ns, rate; /* in parts per million */
    uint64_t stalled_until_ns[ACTORS];
};

struct world {
    uint64_t seed, random, now_ns;
    bool traces;
    struct rkv_config settings;
    uint32_t lease_ms;
    unsigned backlog_records;
    struct server servers[SERVERS];
    struct server *self; /* whose code runs */

    uint64_t due_ns[SERVERS][ACTORS], etcd_due_ns, clients_due_ns;
    uint64_t cut_until_ns[SERVERS + 1][SERVERS + 1]; /* from, to */
    uint64_t slow_until_ns;                          /* messages may be very late */
};

extern struct world world;

/* ---- world.c */

void world_begin(uint64_t seed, bool traces);
void world_run_for(uint64_t ns);

uint64_t random_below(uint64_t limit);
static inline bool one_in(uint64_t n)
{
    return random_below(n) == 0;
}

/* Each order of magnitude is about as likely as any other. */
uint64_t random_span(uint64_t least_ns, uint64_t most_ns);
uint64_t network_delay(void);

uint64_t local_ns(const struct server *server);
uint64_t true_ns(const struct server *server, uint64_t local);
void set_clock_rate(struct server *server);

/* Has the actor run by then. */
void schedule(const struct server *server, enum actor actor, uint64_t due_ns);

/* There are as many addresses as servers. */
static inline unsigned address_number(const char *address)
{
    return (unsigned)(address[1] - '0');
}

struct server *server_at(const char *address);

/* The one whose directory has had this run, or NULL. */
struct server *server_with_boot(uint64_t boot);

void trace(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* A check has failed. It names the seed, and exits with EXIT_VIOLATION. */
#define EXIT_VIOLATION 3
_Noreturn void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* ---- process.c */

void process_start(struct server *server);
void process_terminate(struct server *server, uint64_t down_ns);

/* After a power cut, its peers are not told that their connections have ended. */
void process_kill(struct server *server, bool power_cut, uint64_t down_ns);
void process_alert(void *server);
void member_run(struct server *server);
void supervisor_run(struct server *server);

/* ---- store.c */

static inline struct record *record_at(struct store *store, uint64_t position)
{
    return &store->log[position % LOG_RECORDS];
}

uint64_t store_oldest(const struct store *store);
bool store_has_room(const struct store *store, unsigned records);

/* To the running server's log. Without `keeps_version` the record gets the next one. */
void store_append(struct record record, bool keeps_version);

/* Whether the running server may append a copied change of this kind just now. */
bool store_takes_copy(enum rkv_change_kind kind);

/* What a read of the key gives there, if it is not left to wait for the log. */
bool store_read(unsigned key, uint32_t *value);
void store_sync_to(struct server *server, uint64_t position);
void log_writer_run(struct server *server);
void janitor_run(struct server *server);

#endif
