/* librdmakv: the client of the rdmakv key-value server.
 *
 * THE MODEL
 *
 * Keys are 1 to 4096 bytes and values 0 to 512 MiB, both binary. A read returns a whole value that
 * was written to that key, or a miss. Each key is linearizable across all clients and transports.
 * A batch is not a snapshot.
 *
 *   rdma://HOST:PORT      reads by one-sided RDMA READ, writes by send/recv
 *   local:///SOCKET/PATH  reads from a read-only mapping, writes through shared memory
 *   tcp://HOST:PORT       everything by request
 *   tls://HOST:PORT       the same within TLS, to a server whose certificate is for HOST
 *   rkv://HOST:PORT       the first of local, RDMA and TCP that works; from TCP it returns to RDMA
 *
 * HOST is a name, an IPv4 address, or an IPv6 address in brackets. :PORT may be left out.
 * Any address may end in ?namespace=NAME; see "Namespaces" below. With ?reads=replica or
 * ?reads=any, an etcd cluster's replicas may answer reads, which are then not linearizable; see
 * docs/reference/replica-reads.md. Put '&' between two parameters.
 * The variable RDMAKV_TRAFFIC_CLASS, from 0 to 255, sets the RoCE traffic class of connections.
 * RDMAKV_RAILS, from 1 to 8, is the most adapter ports that long values are striped over.
 *
 * CLUSTERS
 *
 * A shard tells its clients who owns which keys, so its address stands for the whole cluster, and
 * each call goes where its keys are. Keys with the same {tag} in them are on the same shard.
 *
 *   rkv://HOST:PORT,HOST:PORT  any of the shards, in any order; one must be up. Any scheme.
 *   rkv://HOST:PORT/alone      that server only, as with local://. Others' keys: RKV_WRONG_SHARD.
 *
 * Each RDMA connection locks just under 1 MiB. There are at most 64 shards.
 *
 * In a static cluster, servers that disagree on the map, or are listed together but are no shards,
 * give RKV_WRONG_SHARD. So does one that comes back with other slots; to follow a new map, connect
 * anew. The keys of a shard that is down fail with RKV_UNAVAILABLE without waiting for their
 * deadline, the others are served, and it rejoins by itself. Connecting waits for a silent one a
 * fifth of the timeout, and at least a second.
 *
 * In an etcd cluster, any member will do as the address: a primary, a replica or a spare. Calls
 * follow failovers and moves of slots by themselves, and wait for them until their deadline. A
 * one-sided read counts only under a lease from its primary, which reads renew as they go.
 *
 * DEADLINES AND FAILURES
 *
 * Every call ends by the client's timeout. Once it has returned, nothing touches its buffers, the
 * adapter included. A lost connection is made anew by later calls, with back-off. Reads are retried
 * within their deadline. A write is sent again only if it was refused, by a server that is stopping
 * or by a member of an etcd cluster. If it was sent and its reply was lost or late, it ends with
 * RKV_OUTCOME_UNKNOWN. Any other error means that it was not applied. A call whose time runs out
 * ends with RKV_TIMEOUT, or with RKV_UNAVAILABLE if it had no connection or was being refused.
 *
 * A host name is looked up again for each new connection, and every second while one is being made,
 * within the call's timeout. While the resolver is slow or fails, the addresses last found serve.
 *
 * THREADS AND FORK
 *
 * One thread at a time may use a client; give each thread its own. The library handles no signals,
 * and starts a thread only to look up a host name, for as long as that takes. After fork(), the
 * child's calls on an inherited client fail with RKV_FORKED. The child may pass it to rkv_close(),
 * which leaves the parent's connection alone, and may connect anew. But a client that another
 * thread was in a call on is not fit even to close.
 *
 * STRUCTS
 *
 * A struct that begins with `size` may grow in later releases. Start from its _INIT macro, which
 * sets the size and leaves every other field zero, the default. The other structs never change; new
 * results would go at the end of struct rkv_op.
 */
#ifndef RDMAKV_H
#define RDMAKV_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RKV_API __attribute__((visibility("default")))

/* clang-format off */
#ifdef __cplusplus
#define RKV_SIZED(type) ([] { type rkv_ = {}; rkv_.size = sizeof rkv_; return rkv_; }())
#else
#define RKV_SIZED(type) {.size = sizeof(type)}
#endif
/* clang-format on */

#define RKV_DEFAULT_PORT 7477
#define RKV_KEY_BYTES_MAX 4096
#define RKV_VALUE_BYTES_MAX ((size_t)512 << 20)
#define RKV_FIELD_NAME_BYTES_MAX 65536
#define RKV_PIN_MS_MAX 86400000
#define RKV_NAMESPACES_MAX 254
#define RKV_NAMESPACE_NAME_BYTES_MAX 63
#define RKV_NAMESPACE_KEY_BYTES_MAX 4084

/* ---- Statuses ---- */

/* The numbers are part of the wire protocol. Later releases may add more. */
enum rkv_status {
    RKV_OK = 0,
    RKV_NOT_FOUND = 1,        /* no such key */
    RKV_CONDITION_FAILED = 2, /* a conditional write found something else, and changed nothing */
    RKV_UNCHANGED = 3,        /* RKV_IF_CHANGED found the version that the caller has */
    RKV_INVALID = 4,          /* a bad key, argument or address */
    RKV_TOO_LARGE = 5,        /* a value over the limit, or over what this server can ever hold */
    RKV_BUFFER_TOO_SMALL = 6, /* value_size says what is needed */
    RKV_FULL = 7,             /* the server's memory or disk is full */
    RKV_TIMEOUT = 8,
    RKV_UNAVAILABLE = 9,      /* no connection, or no primary that can serve */
    RKV_OUTCOME_UNKNOWN = 10, /* a write may or may not have been applied */
    RKV_UNSUPPORTED = 11,     /* not on this server, transport or machine */
    RKV_NOT_A_NUMBER = 12,    /* a counter is not a 64-bit decimal integer, or would overflow */
    RKV_BUSY = 13,            /* a queue is full, a backup runs or slots move; try again later */
    RKV_NO_RESOURCES = 14,    /* out of memory, locked memory or descriptors */
    RKV_DENIED = 15,          /* not permitted */
    RKV_PROTOCOL = 16,        /* the peer broke the protocol */
    RKV_IO = 17,              /* a disk or device failed */
    RKV_CORRUPT = 18,         /* stored data failed its checksum */
    RKV_FORKED = 19,          /* the client belongs to the parent process */
    RKV_CANCELLED = 20,       /* rkv_cancel() ended it, and it was not applied */
    RKV_WRONG_SHARD = 21,     /* the key belongs to another server, which the message names */
    RKV_WRONG_TYPE = 22,      /* the key holds a hash where a string is wanted, or the reverse */
};

/* A short fixed phrase for a status, such as "not found". Never NULL. */
RKV_API const char *rkv_status_text(enum rkv_status status);

/* The cause of this thread's latest failed call, with the fix where one is known. Never NULL; valid
 * until the thread's next call. Misses and unmet conditions do not set it. */
RKV_API const char *rkv_last_error(void);

/* The library's release, such as "0.1.0". */
RKV_API const char *rkv_version(void);

/* ---- Connecting ---- */

struct rkv_client;

struct rkv_bytes {
    const void *data;
    size_t size;
};

enum rkv_option_flag {
    RKV_NO_SPIN = 1 << 0,        /* sleep at once when waiting */
    RKV_NO_TOKEN_CACHE = 1 << 1, /* every RDMA GET starts at the index */
    RKV_LAZY_CONNECT = 1 << 2,   /* rkv_connect() succeeds while the server is down */
    RKV_FAIL_FAST = 1 << 3,      /* do not wait for a server to return, or for a failover */
    RKV_SEND_ON_REAP = 1 << 4,   /* rkv_submit() only queues, so that many batches share one send */
};

struct rkv_options {
    size_t size;
    uint32_t flags;            /* enum rkv_option_flag */
    uint32_t timeout_ms;       /* of each call; default 10,000 */
    uint32_t spin_us;          /* polling before a wait sleeps; default 200 */
    uint32_t token_cache_keys; /* keys whose place is remembered over RDMA; default 65,536 */
    /* Told once if rkv:// falls back to TCP, and if registered memory cannot be pinned on some
     * device. By default that goes to standard error. */
    void (*warn)(void *context, const char *message);
    void *warn_context;
    /* Asked every 50 ms during a blocking call other than rkv_reap(), from its thread. If it gives
     * non-zero, the call ends as by rkv_cancel(). It must not use the client. */
    int (*interrupted)(void *context);
    void *interrupted_context;
    /* The file whose first line is the secret; default $RDMAKV_SECRET_FILE, and "" for none. Each
     * reconnect reads it again. A wrong, missing or unreadable secret ends the calls that waited
     * for the connection with RKV_DENIED, as does a write with a read-only one. */
    const char *secret_file;
    /* For tls://, which never falls back to another transport; with any other address they give
     * RKV_INVALID. The defaults are $RDMAKV_TLS_CA_FILE and so on, and "" is none. Each reconnect
     * reads the files again. A bad file, or a certificate that either side refuses, gives
     * RKV_DENIED. */
    const char *tls_ca_file;     /* vouches for servers; with none, the system's authorities do */
    const char *tls_cert_file;   /* this client's certificate, for a server that asks for one */
    const char *tls_key_file;    /* its key, unless that is in tls_cert_file */
    const char *tls_server_name; /* that servers' certificates must have, in place of their hosts */
};
#define RKV_OPTIONS_INIT RKV_SIZED(struct rkv_options)

/* `options` may be NULL. Sets *client only on success. It tries once, so it fails at once where
 * nothing listens. */
RKV_API enum rkv_status rkv_connect(const char *url, const struct rkv_options *options,
                                    struct rkv_client **client);

/* Accepts NULL. Batches still in flight are abandoned: their buffers are free on return, and their
 * writes may have been applied. Over RDMA it may wait up to 20 ms, to tell the server which keys
 * were read last. */
RKV_API void rkv_close(struct rkv_client *client);

/* For calls and batches that start from now on. 0 restores the default. */
RKV_API void rkv_set_timeout(struct rkv_client *client, uint32_t timeout_ms);

/* An address for a further client. In an etcd cluster it lists up to eight members of this client's
 * map, since those first given may be gone. Otherwise it is the one given. It asks no server. The
 * text lasts as for rkv_get(). */
RKV_API enum rkv_status rkv_current_url(struct rkv_client *client, const char **url);

/* ---- One key at a time ---- */

/* The bytes belong to the client and stay valid until its next call, which may take them as an
 * argument. They have no particular alignment. Only RKV_OK sets *value. */
RKV_API enum rkv_status rkv_get(struct rkv_client *client, struct rkv_bytes key,
                                struct rkv_bytes *value);

RKV_API enum rkv_status rkv_put(struct rkv_client *client, struct rkv_bytes key,
                                struct rkv_bytes value);

/* RKV_NOT_FOUND if there was no such key. */
RKV_API enum rkv_status rkv_delete(struct rkv_client *client, struct rkv_bytes key);

/* ---- Operations in full, alone or in batches ---- */

struct rkv_buffer {
    void *data;
    size_t size;
};

enum rkv_op_kind {
    RKV_OP_GET = 1,
    RKV_OP_EXISTS = 2, /* gives value_size, version and ttl_ms, but no bytes */
    RKV_OP_PUT = 3,
    RKV_OP_DELETE = 4,
    RKV_OP_INCREMENT = 5, /* adds `delta` to a counter: decimal text, 0 if absent */
    RKV_OP_EXPIRE = 6,    /* gives an existing key `ttl_ms`; 0 removes its TTL */
    /* Keeps an existing key from eviction for `ttl_ms`, up to RKV_PIN_MS_MAX. RKV_FULL at the
     * server's cap. 0 unpins it, or gives RKV_NOT_FOUND if it had no pin. A pin ends early if its
     * key is deleted, expires or changes servers. */
    RKV_OP_PIN = 7,
};

/* A delete or expire of an absent key ends in RKV_NOT_FOUND, whatever its condition. */
enum rkv_op_flag {
    RKV_IF_ABSENT = 1 << 0,  /* put. A long value is not sent if the key exists. */
    RKV_IF_PRESENT = 1 << 1, /* put */
    RKV_IF_VERSION = 1 << 2, /* put, delete, expire: only if the key has `version` */
    RKV_IF_CHANGED = 1 << 3, /* get: RKV_UNCHANGED, and no bytes, if the key has `version` */
    RKV_KEEP_TTL = 1 << 4,   /* put, with no ttl_ms: leave the key's expiry as it is */
    RKV_RANGE = 1 << 5,      /* get: up to `length` bytes from `offset`, all of one version */
    RKV_HASH = 1 << 6,       /* get, put: the value is a packed hash; see "Hashes" below */
    RKV_ANY_TYPE = 1 << 7,   /* get: a string or a packed hash, as the result's `type` says */
};

/* The numbers are stored, and are part of the wire protocol. */
enum rkv_type {
    RKV_TYPE_STRING = 0, /* any bytes */
    RKV_TYPE_HASH = 1,
};

/* Every write gives its key a new version: a number, never 0, that is never issued again. */
struct rkv_result {
    enum rkv_status status;
    enum rkv_type type;     /* get, exists */
    struct rkv_bytes value; /* get: the bytes; with `buffers`, data is NULL and size is the count */
    uint64_t value_size;    /* get, exists: of the whole value */
    uint64_t version;       /* read or written; after an unmet condition, the key's own or 0 */
    uint64_t ttl_ms;        /* get, exists: time left, less up to a round trip; 0 for no TTL */
    int64_t counter;        /* increment: the sum */
};

struct rkv_op {
    size_t size;
    enum rkv_op_kind kind;
    uint32_t flags; /* enum rkv_op_flag */
    struct rkv_bytes key;
    struct rkv_bytes value;         /* put */
    const struct rkv_bytes *pieces; /* put: in place of `value`, these joined */
    size_t piece_count;
    /* get: fill these in order, in place of the client's memory. Unless the get succeeds, their
     * contents are undefined, as are the bytes past the value's end. */
    const struct rkv_buffer *buffers;
    size_t buffer_count;
    uint64_t offset, length;
    uint64_t version;
    uint64_t ttl_ms; /* put, expire, and an increment that creates its key; 0 is for ever */
    int64_t delta;
    struct rkv_result result;
};
#define RKV_OP_INIT RKV_SIZED(struct rkv_op)

/* Runs the operations side by side under one deadline, and sets each one's result. Each server
 * applies its writes in the order given, and a key's writes keep that order when it changes
 * servers. A read may or may not see the writes of its own batch.
 * Returns RKV_OK if each ended in RKV_OK, RKV_NOT_FOUND, RKV_CONDITION_FAILED or RKV_UNCHANGED, and
 * else the first other status. Only a refusal of the call itself (RKV_FORKED, a NULL, a wrong
 * `size`) sets no result. Values in the client's memory last as for rkv_get(). */
RKV_API enum rkv_status rkv_run(struct rkv_client *client, struct rkv_op *ops, size_t count);

/* Does a get or an exists only if that takes no wait and no long copy: the server is local, and the
 * value at most 64 KiB. Then it sets the result and gives 1. Otherwise it gives 0 and reports
 * nothing, not even a mistake: pass the operation to rkv_run(). Values last as for rkv_get(). */
RKV_API int rkv_try_read(struct rkv_client *client, struct rkv_op *op);

/* Sets *leading to how many keys exist before the first that does not. */
RKV_API enum rkv_status rkv_count_leading(struct rkv_client *client, const struct rkv_bytes *keys,
                                          size_t count, size_t *leading);

enum rkv_renewal_flag {
    /* The reads are of a chain, head first, in which a key is of no use without those before it.
     * No key is renewed past an earlier one, so earlier ones that are nearly due are renewed
     * along with one that is. */
    RKV_RENEW_CHAIN = 1 << 0,
};

/* Renewal on use. Given gets and exists that have run, it writes the operations that give `ttl_ms`
 * anew to each hit with less than half of that left. Usually there are none; otherwise run or
 * submit them. `renewals` has room for `count`, and they point to the reads' keys. It asks no
 * server, and values in a client's memory stay valid.
 *
 * A key with no TTL is left alone, no TTL is shortened, and a key that was written since its read
 * ends in RKV_CONDITION_FAILED. Like any write, a renewal gives its key a new version. */
RKV_API enum rkv_status rkv_plan_renewals(const struct rkv_op *reads, size_t count, uint64_t ttl_ms,
                                          uint32_t flags, struct rkv_op *renewals,
                                          size_t *renewal_count);

/* Lets adapters use this memory, so that values over 64 KiB go to and from it with no copy, striped
 * over every adapter that reaches the server. It lasts across reconnects, and costs nothing on
 * other transports. Up to 1,024 regions, which may not overlap.
 *
 * It counts against the memlock limit once for each RDMA device in use, and a failure is returned
 * here. For a device that comes into use later, or that would only add bandwidth, it goes to
 * `warn`, and that device is not used for them. The call waits up to a second for the queue pairs
 * that will carry the values.
 *
 * Values travel in chunks of 131,008 B. A get copies one that does not all go to registered memory,
 * or goes to over eight buffers. A put copies the pieces that are not registered, and all of a
 * value of which under half is. */
RKV_API enum rkv_status rkv_register(struct rkv_client *client, void *memory, size_t bytes);

/* RKV_BUSY while a batch in flight reads into it. */
RKV_API enum rkv_status rkv_unregister(struct rkv_client *client, void *memory);

/* ---- Hashes ----
 *
 * A hash is a key with named fields, as the Redis port's HSET makes it. It is stored packed, as one
 * value, so a get fetches it one-sidedly like any other, and all its fields are of one version.
 * Single fields are changed through the Redis port.
 *
 * A get or an increment that finds the other type gives RKV_WRONG_TYPE. A put replaces either, and
 * the other operations take either. */

struct rkv_field {
    struct rkv_bytes name; /* of up to RKV_FIELD_NAME_BYTES_MAX */
    struct rkv_bytes value;
};

/* Every field, in no promised order. They last as for rkv_get(). */
RKV_API enum rkv_status rkv_get_hash(struct rkv_client *client, struct rkv_bytes key,
                                     const struct rkv_field **fields, size_t *count);

/* Sets the value of each field that the caller has named; its `data` is NULL if the hash lacks the
 * field. For a few fields of a long hash it reads only the parts that it needs, unless a write
 * comes between them. The values last as for rkv_get(). */
RKV_API enum rkv_status rkv_get_fields(struct rkv_client *client, struct rkv_bytes key,
                                       struct rkv_field *fields, size_t count);

/* Replaces the key by a hash of at least one field. No name may be given twice. */
RKV_API enum rkv_status rkv_put_hash(struct rkv_client *client, struct rkv_bytes key,
                                     const struct rkv_field *fields, size_t count);

/* The next three are for operations with RKV_HASH, and need no client. This one makes the value of
 * a put. The caller passes packed->data to free(). */
RKV_API enum rkv_status rkv_pack_hash(const struct rkv_field *fields, size_t count,
                                      struct rkv_buffer *packed);

/* Lists the fields of a get's value, into which they then point. It sets *count also with
 * RKV_BUFFER_TOO_SMALL. RKV_CORRUPT if the bytes are no packed hash. */
RKV_API enum rkv_status rkv_unpack_hash(struct rkv_bytes packed, struct rkv_field *fields,
                                        size_t capacity, size_t *count);

/* As rkv_get_fields(), in a get's value. */
RKV_API enum rkv_status rkv_find_fields(struct rkv_bytes packed, struct rkv_field *fields,
                                        size_t count);

/* ---- Asynchronous batches ---- */

struct rkv_completion {
    void *tag;
    enum rkv_status status; /* as rkv_run() would return */
};

/* Starts what rkv_run() would do, and never waits. On RKV_OK the operations and all that they point
 * to belong to the library until rkv_reap() returns `tag`. At most 4,096 batches may be unreaped.
 */
RKV_API enum rkv_status rkv_submit(struct rkv_client *client, struct rkv_op *ops, size_t count,
                                   void *tag);

/* Readable whenever rkv_reap() has work to do, which may not finish a batch. It stays the same for
 * the client's life. Only poll it. The first call makes it, and returns -1 if it cannot. */
RKV_API int rkv_descriptor(struct rkv_client *client);

/* Moves batches on, and returns up to `capacity` that have ended, waiting up to `wait_ms` for the
 * first. Values in the client's memory last as for rkv_get(). rkv_last_error() then describes only
 * the last failed completion; to have the cause of each, reap one at a time. */
RKV_API enum rkv_status rkv_reap(struct rkv_client *client, uint32_t wait_ms,
                                 struct rkv_completion *completions, size_t capacity,
                                 size_t *count);

/* Ends the batches with this tag as their deadline would, but with RKV_CANCELLED. They must still
 * be reaped. RKV_NOT_FOUND if no unreaped batch has the tag. */
RKV_API enum rkv_status rkv_cancel(struct rkv_client *client, void *tag);

/* ---- Walking the keys ---- */

struct rkv_scan;

enum rkv_scan_flag {
    RKV_SCAN_ANY_ORDER = 1 << 0, /* works on a server with no disk, too */
    RKV_SCAN_KEYS_ONLY = 1 << 1,
    RKV_SCAN_ANY_TYPE = 1 << 2, /* a hash comes packed, and its item's `type` says so */
};

struct rkv_scan_options {
    size_t size;
    uint32_t flags;          /* enum rkv_scan_flag */
    uint32_t page_items;     /* fetched at a time; default 256 */
    struct rkv_bytes prefix; /* only keys that begin with this, */
    struct rkv_bytes from;   /* are not before this, */
    struct rkv_bytes before; /* and are before this; each may be empty */
    struct rkv_bytes cursor; /* resume from an rkv_scan_cursor() of a scan with these options */
};
#define RKV_SCAN_OPTIONS_INIT RKV_SIZED(struct rkv_scan_options)

/* Walks keys in bytewise order. It sees every write acknowledged before it began, and a key that
 * exists throughout exactly once. It is no snapshot, and holds nothing on the server. A server with
 * no disk keeps no order: there rkv_scan_next() gives RKV_UNSUPPORTED without RKV_SCAN_ANY_ORDER.
 * In an etcd cluster it is always in order, and goes on through failovers and moves. Once its
 * namespace has been swapped, it gives RKV_CANCELLED. */
RKV_API enum rkv_status rkv_scan_open(struct rkv_client *client,
                                      const struct rkv_scan_options *options,
                                      struct rkv_scan **scan);

/* RKV_NOT_FOUND at the end. The bytes last until the next call on the scan or its client. After an
 * error it may be called again.
 *
 * RKV_CORRUPT with *key set says that this key's value is damaged on the server's disk. *item is
 * untouched, and the next call goes on with the next key. So it is with RKV_WRONG_TYPE, for a hash
 * that a scan of values meets without RKV_SCAN_ANY_TYPE. After any other error *key is empty, and
 * the next call tries the same step again. That includes an RKV_CORRUPT that no key is known for.
 */
RKV_API enum rkv_status rkv_scan_next(struct rkv_scan *scan, struct rkv_bytes *key,
                                      struct rkv_result *item);

/* Opaque bytes from which another scan can go on. It may repeat keys of the current page. */
RKV_API struct rkv_bytes rkv_scan_cursor(const struct rkv_scan *scan);

/* Accepts NULL. Close scans before their client. */
RKV_API void rkv_scan_close(struct rkv_scan *scan);

/* ---- Deleting by prefix ---- */

struct rkv_deletion {
    size_t size;
    struct rkv_bytes prefix; /* 1 to 4096 bytes, and the same in each call */
    uint64_t deleted;        /* keys so far; too few after a lost reply, a restart or a failover */
    uint64_t state[8];       /* the library's */
};
#define RKV_DELETION_INIT RKV_SIZED(struct rkv_deletion)

/* Has the server, or every shard, delete the keys that begin with the prefix, in the background.
 * It waits up to `wait_ms` for the end, and for each answer up to the client's timeout.
 *
 * RKV_OK means that it has ended: every key whose last put or increment was acknowledged before the
 * first call is gone. A key that is put between the first call and that RKV_OK may or may not be.
 * RKV_BUSY means that it is running everywhere, and goes on whether or not the client stays. After
 * that or any error, some keys may be gone; call again with the same struct to go on waiting, on
 * any client of the same address. There is nothing to free.
 *
 * A server that restarts or loses its role drops the work. The next call has it, or its successor,
 * begin again, so only a caller that waits for RKV_OK can be sure. RKV_NO_RESOURCES if a server is
 * running 1,024 deletions. */
RKV_API enum rkv_status rkv_delete_prefix(struct rkv_client *client, struct rkv_deletion *deletion,
                                          uint32_t wait_ms);

/* ---- Watching the keys ----
 *
 * A watcher is told of each change once readers can see it and no crash can undo it. A key's events
 * are in order, and a flush is in order with its server's keys. Different keys' are in any order.
 * A watcher that falls 16 MiB behind gets RKV_EVENT_MISSED; no writer waits for it. */

struct rkv_watcher;

enum rkv_event_kind {
    RKV_EVENT_STORED = 1, /* any write that leaves a value, a change of TTL included */
    RKV_EVENT_DELETED = 2,
    /* Only of a key that is in the server's memory as its TTL ends. With no disk, all are. */
    RKV_EVENT_EXPIRED = 3,
    RKV_EVENT_EVICTED = 4, /* gone to make room; not a key that is still on the server's disk */
    RKV_EVENT_FLUSHED = 5, /* every key of one server is gone, with no event for each */
    /* Changes before this one may be untold: the watcher was slow or lost a connection, a
     * cluster's map changed, or one of several shards was flushed. A scan that begins now, and then
     * the later events, give the truth. */
    RKV_EVENT_MISSED = 6,
};

struct rkv_event {
    enum rkv_event_kind kind;
    struct rkv_bytes key; /* empty for the last two; lasts until the watcher's next call */
    /* Of a key that was stored, and else 0. The TTL is what was left when the server sent this. */
    uint64_t value_size, version, ttl_ms;
};

struct rkv_watcher_options {
    size_t size;
    struct rkv_bytes prefix; /* only keys that begin with this */
};
#define RKV_WATCHER_OPTIONS_INIT RKV_SIZED(struct rkv_watcher_options)

/* Connects as rkv_connect() does, and returns once every shard is watched. Either options may be
 * NULL. The rules for threads and fork are a client's. RKV_BUSY if a server has 32 watchers. */
RKV_API enum rkv_status rkv_watcher_open(const char *url, const struct rkv_options *connection,
                                         const struct rkv_watcher_options *options,
                                         struct rkv_watcher **watcher);

/* RKV_NOT_FOUND if no event comes within `wait_ms`. An error says that some server is not being
 * watched, and is repeated about once a timeout while that lasts. Call again: the other shards'
 * events go on, and RKV_EVENT_MISSED follows when that server is back. */
RKV_API enum rkv_status rkv_watcher_next(struct rkv_watcher *watcher, uint32_t wait_ms,
                                         struct rkv_event *event);

/* As rkv_descriptor(). Wait for it only after rkv_watcher_next() has given RKV_NOT_FOUND. */
RKV_API int rkv_watcher_descriptor(struct rkv_watcher *watcher);

/* Accepts NULL. */
RKV_API void rkv_watcher_close(struct rkv_watcher *watcher);

/* ---- Namespaces ----
 *
 * A client whose address ends in ?namespace=NAME has only that namespace's keys, of up to
 * RKV_NAMESPACE_KEY_BYTES_MAX. Any other has those of "default". While there is no such namespace,
 * connecting and calls for keys give RKV_INVALID. A namespace is no security boundary: any client
 * may read the whole arena, and may choose any namespace.
 *
 * A name has 1 to 63 letters, digits, '.', '_' and '-'. These calls go to every shard, and all must
 * be up. They set rkv_last_error() for any status but RKV_OK. After RKV_OUTCOME_UNKNOWN some shards
 * may lack the change, until the next change of any namespace brings it to them. */

/* On each shard, no other namespace can evict it below `memory_bytes`, at least 1 MiB.
 * RKV_CONDITION_FAILED if it exists, and RKV_FULL if a shard has not that much left to promise. */
RKV_API enum rkv_status rkv_create_namespace(struct rkv_client *client, const char *name,
                                             uint64_t memory_bytes);

/* This and the next two give RKV_NOT_FOUND if there is no such namespace. */
RKV_API enum rkv_status rkv_resize_namespace(struct rkv_client *client, const char *name,
                                             uint64_t memory_bytes);

/* On return no client can reach its keys, which the servers then delete in the background. */
RKV_API enum rkv_status rkv_drop_namespace(struct rkv_client *client, const char *name);

/* Exchanges two names at one moment, for every client and shard. Keys, memory and counts stay
 * together. A batch that only reads gets all its results from one side of the swap. Giving a swap
 * again while it is half done finishes it. */
RKV_API enum rkv_status rkv_swap_namespaces(struct rkv_client *client, const char *first,
                                            const char *second);

struct rkv_namespace {
    char name[RKV_NAMESPACE_NAME_BYTES_MAX + 1];
    uint32_t id;      /* which stays with its keys through a swap; 0 for "default" */
    uint16_t settled; /* 0 while a change has reached only some of the shards */
    uint16_t shards;
    uint64_t memory_bytes; /* promised on each of them */
    /* Summed over the shards. The first two are of what is in memory, and the others count from
     * each server's start. */
    uint64_t used_bytes, keys, hits, misses, evictions;
};

/* "default" comes first, and then the others by name. Redis's databases, db1 to db15, are left out
 * until they are used, and have 0 memory_bytes while they share the default one's. The results last
 * as for rkv_get(). */
RKV_API enum rkv_status rkv_list_namespaces(struct rkv_client *client,
                                            const struct rkv_namespace **namespaces, size_t *count);

/* ---- The server as a whole ----
 *
 * On a cluster these go to every shard's primary at once, and fail if any does. The others have
 * then still deleted their keys, or begun their backups. */

/* RKV_UNAVAILABLE, with the cause, from a server that is not ready: one whose /readyz fails. */
RKV_API enum rkv_status rkv_ping(struct rkv_client *client);

/* Deletes every key of the client's namespace. RKV_BUSY if an etcd cluster is moving slots, and
 * goes on doing so. Once there are named namespaces, it works as rkv_delete_prefix() does, and
 * gives RKV_BUSY if that is still running at the timeout. */
RKV_API enum rkv_status rkv_delete_all(struct rkv_client *client);

/* Lines of "name value". With several shards: the sum of each count, the other lines on which all
 * agree, and then each shard's own as "shard1.name value". The text lasts as for rkv_get(). */
RKV_API enum rkv_status rkv_server_stats(struct rkv_client *client, const char **text);

/* Starts a consistent copy of all acknowledged writes, in a new folder on the server's machine that
 * the server chooses and *path names. The backup_* lines of rkv_server_stats() follow its progress.
 * For a cluster, *path has a line for each shard. RKV_BUSY while another is running. The text lasts
 * as for rkv_get(). */
RKV_API enum rkv_status rkv_backup(struct rkv_client *client, const char **path);

/* Has one member of an etcd cluster carry out a command of `kvctl cluster`, such as "status" or
 * "add --to 2 db7:7477", of up to 4,000 bytes. It needs no cluster yet, and does not wait for the
 * cluster to settle. Any command but "status" counts as a write. If the JSON has "again": true,
 * only a first step was taken, as when a primary is removed; repeat the command until it has not.
 * The JSON lasts as for rkv_get(). */
RKV_API enum rkv_status rkv_cluster(struct rkv_client *client, const char *command,
                                    const char **json);

/* ---- The client's own counts ---- */

struct rkv_client_stats {
    size_t size;
    const char *transport; /* "rdma", "local", "tcp"; "mixed" if shards differ; "none" at first */
    const char *reason;    /* why that one; valid until the client's next call */
    uint64_t reads;        /* gets and exists */
    uint64_t one_sided;    /* those that ended without asking the server */
    uint64_t warm;         /* those among them that a cached token served */
    uint64_t retries;      /* lookups begun again because the server was writing there */
    uint64_t requests;     /* sent to a server so far, to be answered */
    uint64_t round_trips; /* dependent network waits, summed over operations; 0 for a mapped read */
    uint64_t rdma_reads;  /* READ work requests */
    uint64_t doorbells;   /* calls that posted READs */
    uint64_t direct_bytes; /* value bytes that the adapter put straight into registered memory */
    uint64_t reconnects;
    uint64_t direct_sent_bytes; /* value bytes that it took straight from there */
    uint64_t rails;             /* queue pairs now open for those: one for each server and port */
};
#define RKV_CLIENT_STATS_INIT RKV_SIZED(struct rkv_client_stats)

/* Needs nothing from the server. */
RKV_API enum rkv_status rkv_get_client_stats(struct rkv_client *client,
                                             struct rkv_client_stats *stats);

#ifdef __cplusplus
}
#endif

#endif
