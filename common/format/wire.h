/* The request protocol, the same on every transport. docs/internals/protocol.md describes it.
 *
 * A frame is a header, a key and data, with no padding. A reply has its request's type and id, and
 * replies come in any order. A connection's writes are applied in the order sent. A failure's reply
 * carries its message as data. Fields that a type does not use are 0. */
#ifndef RKV_COMMON_WIRE_H
#define RKV_COMMON_WIRE_H

#include <stdint.h>

#include "common/auth/secret.h"
#include "common/base/error.h"
#include "common/cluster/map.h"
#include "common/format/catalog.h"
#include "common/format/layout.h"

#define RKV_PROTOCOL_MAGIC 0x31564b52 /* "RKV1" */
#define RKV_PROTOCOL_VERSION 2

/* Every link carries frames this long, enough for a SCAN with three of the longest keys.
 * rkv_link.frame_bytes_max may allow more. */
#define RKV_FRAME_BYTES_MIN 12800
/* The limit instead, until a peer has proved a secret that the server asks for. */
#define RKV_UNAUTHENTICATED_FRAME_BYTES_MAX 4096
/* The most data that a peer takes in the reply to its HELLO. */
#define RKV_GREETING_BYTES_MAX ((size_t)65536 + RKV_MAP_TEXT_BYTES)
/* In place of a shard's number, for a member of an etcd cluster that is no primary. */
#define RKV_NO_SHARD 0xffff
/* STAGE frames that no PUT has claimed yet. */
#define RKV_STAGES_MAX 32
#define RKV_CONTROL_REPLY_BYTES_MAX ((size_t)1 << 20)
#define RKV_TTL_MS_MAX ((uint64_t)1 << 53)

enum rkv_frame_type {
    /* The client's first frame. data: rkv_hello. The reply's data: rkv_welcome, the path of the
     * server's Unix socket, a shard's map, and over RDMA an rkv_token for each slice. Over a Unix
     * socket, the descriptors of the life page and then of each slice arrive with or before its
     * last byte.
     * On a socket, a server with a secret first replies RKV_DENIED, with a challenge as the key.
     * The client then sends its HELLO again, with the proof as the key. That reply, and the
     * RKV_UNSUPPORTED for a client of other versions, have the server's protocol as `version`. */
    RKV_FRAME_HELLO = 1,
    /* Reply: number = the server's clock in ms, rounded down. From a member of an etcd cluster
     * also a read lease: for lease_ms from when the ping was sent, the arena answers for the slots
     * that the map of this epoch gives the server. 0 is no lease.
     * With RKV_FRAME_IF_READY, a server that is not ready replies RKV_UNAVAILABLE and the cause. */
    RKV_FRAME_PING = 2,
    /* key; RKV_IF_CHANGED with version; up to `size` bytes from offset `number`, so size 0 only
     * asks whether it exists. Reply, also with RKV_UNCHANGED: version, size = of the whole value,
     * number = ms left or 0; RKV_HASH if it is one; data. RKV_WRONG_TYPE unless the key holds a
     * string, or with RKV_HASH a hash, or RKV_ANY_TYPE is set. With RKV_FRAME_PROBE it counts as no
     * hit or miss. */
    RKV_FRAME_GET = 3,
    /* key; RKV_IF_ABSENT, RKV_IF_PRESENT, RKV_IF_VERSION with version, RKV_KEEP_TTL, RKV_HASH;
     * number = TTL in ms; size = of the value; data. With RKV_FRAME_STAGED, the data is only the
     * uint32_t id of the oldest STAGE, which has arrived. Reply: version. */
    RKV_FRAME_PUT = 4,
    /* key; RKV_IF_VERSION with version. Reply: version. */
    RKV_FRAME_DELETE = 5,
    /* key; number = delta; size = TTL in ms if this creates the key. Reply: version, number = sum.
     */
    RKV_FRAME_ADD = 6,
    /* key; RKV_IF_VERSION with version; number = TTL in ms, or 0 for none. Reply: version. */
    RKV_FRAME_EXPIRE = 7,
    /* More data for the PUT or reply with this id, whose last frame had RKV_FRAME_MORE. A client
     * may put anything but another write between pieces, and a server any reply. A refused PUT may
     * be answered before its last piece. The client then, or whenever it gives up, ends it with an
     * empty piece that has RKV_FRAME_ABORT; a PUT that was not yet answered is answered
     * RKV_CANCELLED.
     * A server that cannot finish a reply ends it with a piece that has a failure as its status,
     * the message as its data, and no RKV_FRAME_MORE. That call fails; the connection goes on. */
    RKV_FRAME_PIECE = 8,
    /* One page. flags: enum rkv_scan_flag; number = items wanted, a hint; data: rkv_scan_request,
     * then the bytes of from, before and cursor. Reply: size = of all its data; data: a uint16_t
     * and that many bytes of cursor, none at the end of the scan; then for each item an
     * rkv_scan_item, its key and its value. A page may be empty without being the last. In an
     * ordered scan, any key is a cursor: the page begins after it. */
    RKV_FRAME_SCAN = 9,
    /* RKV_UNSUPPORTED from a server that has namespaces; a DELETE_PREFIX does the work there. */
    RKV_FRAME_FLUSH = 10,
    /* Reply: size = of all its data; data: lines of "name value". */
    RKV_FRAME_STATS = 11,
    /* Reply: size = of all its data; data: the path of the backup that has begun. */
    RKV_FRAME_BACKUP = 12,
    /* No reply. data: rkv_use, then the uint64_t hashes of keys that were read one-sidedly. */
    RKV_FRAME_USE = 13,
    /* From the server, with id 0: why it is closing the connection. status: a failure, never
     * RKV_OK; data: its message. With RKV_FRAME_CLEAN, no request that is still unanswered was or
     * will be applied, so the client may send those again. */
    RKV_FRAME_GOODBYE = 14,
    /* Reply: epoch; slot = the server's shard, or RKV_NO_SHARD; size = of all its data; data: the
     * map's text, which is empty until there is a cluster. A member that has refused a write with
     * RKV_WRONG_SHARD or RKV_UNAVAILABLE refuses the connection's later writes with RKV_UNAVAILABLE
     * until this frame comes, so that writes which are sent again keep their order. */
    RKV_FRAME_MAP = 15,
    /* data: a command of `kvctl cluster`, in words. Reply: size = of all its data; data: JSON.
     */
    RKV_FRAME_CLUSTER = 16,
    /* Between servers; see server/replication/stream.h. */
    RKV_FRAME_FOLLOW = 17,
    RKV_FRAME_FETCH = 18,
    RKV_FRAME_ACK = 19,
    /* From a server with a secret, just before its reply to a HELLO that has a challenge. data: its
     * rkv_proof. */
    RKV_FRAME_PROOF = 20,
    /* The long value of a later PUT comes ahead of it, on rails. Its ids are apart from requests'.
     * key; size = of the value; data: the uint32_t number of each rail that may carry it. Each
     * reply has a byte for each next chunk: the place in that list of the rail which now awaits it.
     * The last has no data, and says that all have arrived: version = the digest of their
     * checksums. After a reply with a failure, no more chunks are asked for until an empty STAGE
     * with RKV_FRAME_ABORT has come. That drops every value which no PUT has claimed. */
    RKV_FRAME_STAGE = 21,
    /* No reply. The reply in pieces to the GET with this id may end at once, with an empty piece.
     */
    RKV_FRAME_CANCEL = 22,
    /* Needs RKV_FEATURE_WATCH. The next page of events, within RKV_WATCH_HOLD_MS even if it is
     * empty. data: a prefix; version = the number of the last page, or 0; epoch as for a SCAN.
     * Reply: version = this page's number; size = of all its data; data: for each event an
     * rkv_watch_item and its key. Page 1 is empty, and says that the stream begins here, so events
     * before it are lost. A WATCH that still waits when another comes gets RKV_CANCELLED. */
    RKV_FRAME_WATCH = 23,
    /* key; number = for how many ms it is not to be evicted, or 0 to end that. Reply: version. */
    RKV_FRAME_PIN = 24,
    /* data: a prefix; version = an id that the client has drawn; epoch as for a SCAN. It begins to
     * delete the prefix's keys, unless that deletion is running or has ended under this map. Reply,
     * at once: version = 1 if it has ended, or else 0; number = keys deleted since its last reply.
     * With RKV_FRAME_EVERY_KEY there is no prefix. size = if not 0, the id that the connection's
     * namespace must have. */
    RKV_FRAME_DELETE_PREFIX = 25,
    /* data: nothing, or a catalog for the server to take if it is of a later generation than its
     * own; epoch as for a SCAN. The server does that in the background. Reply, at once: size = of
     * all its data; data: rkv_catalog_report, the catalog in force, and an rkv_namespace_counts for
     * the default namespace and then for each entry. */
    RKV_FRAME_NAMESPACES = 26,
    /* data: an operator's action and its arguments, each with a zero byte after it;
     * docs/internals/protocol.md lists them. Reply: size = of all its data; data: lines of text. */
    RKV_FRAME_CONTROL = 27,
    /* Between servers, to repair a damaged value; see server/replication/stream.h. */
    RKV_FRAME_COPY = 40,
    RKV_FRAME_REPAIR = 41,
};

/* The low bits of a frame's flags are enum rkv_op_flag, or enum rkv_scan_flag. */
enum rkv_frame_flag {
    RKV_FRAME_MORE = 1 << 15,
    RKV_FRAME_ABORT = 1 << 14,
    RKV_FRAME_CLEAN = 1 << 13,    /* GOODBYE */
    RKV_FRAME_PROBE = 1 << 12,    /* GET: a put asks whether its key exists */
    RKV_FRAME_IF_READY = 1 << 11, /* PING */
    RKV_FRAME_STAGED = 1 << 10,   /* PUT */
    RKV_FRAME_EVERY_KEY = 1 << 9, /* DELETE_PREFIX */
    /* GET, PING: a replica may answer. The reply to such a PING has the lease's shard in `slot`. */
    RKV_FRAME_FROM_REPLICA = 1 << 8,
};

struct rkv_frame_header {
    uint32_t bytes; /* of the whole frame */
    uint8_t type;
    uint8_t status; /* replies: enum rkv_status */
    uint16_t flags;
    uint32_t id;
    uint16_t key_bytes;
    uint16_t slot; /* in an RKV_WRONG_SHARD reply, the key's; in a MAP reply, a shard */
    /* In a PING, MAP, RKV_WRONG_SHARD or RKV_UNAVAILABLE reply: that of the server's map. In a SCAN
     * or FLUSH: if not 0, that of the client's; a server with another replies RKV_WRONG_SHARD. */
    uint32_t epoch;
    uint32_t lease_ms;
    uint64_t size;
    uint64_t version;
    int64_t number;
};
_Static_assert(sizeof(struct rkv_frame_header) == 48, "wire format");

enum rkv_feature {
    /* Over a Unix socket: a last descriptor comes with the greeting, and all later frames go
     * through the rings in it; see common/link/ring_link.h. */
    RKV_FEATURE_RINGS = 1 << 0,
    RKV_FEATURE_WATCH = 1 << 1,
};

enum rkv_rdma_service {
    RKV_RDMA_NOT_SERVED = 0,
    RKV_RDMA_SERVED = 1, /* on some address */
    RKV_RDMA_LOST = 2,   /* it was, and will be again when its device or address is back */
};

/* How a server that has lost it begins to say why it is not ready. */
#define RKV_RDMA_IS_DOWN "RDMA is down"

/* This and rkv_welcome may grow: a reader ignores the bytes that it does not know. */
struct rkv_hello {
    uint32_t magic;
    uint16_t version_min, version_max;
    uint64_t features;              /* offered: enum rkv_feature */
    struct rkv_challenge challenge; /* for the server to answer, or zeros */
    /* Whose keys the connection is for, with zeros after it. Empty, or left out, is the default. */
    struct rkv_namespace_name namespace_name;
};
_Static_assert(sizeof(struct rkv_hello) == 112, "wire format");

/* What a name stands for. It never changes for a connection: the server closes that instead. */
enum rkv_naming {
    RKV_NAMING_DEFAULT = 0,
    RKV_NAMING_FOUND = 1,
    RKV_NAMING_UNKNOWN = 2,  /* requests for keys get RKV_INVALID */
    RKV_NAMING_SWAPPING = 3, /* they get RKV_BUSY */
};

/* The reply's `size` is that of all its data. */
struct rkv_welcome {
    uint32_t magic;
    uint16_t version;
    uint16_t welcome_bytes; /* of this struct, as the server knows it */
    uint64_t features;      /* those offered that the server has too */
    uint64_t boot_id;       /* random */
    uint64_t clock_ms;      /* the server's clock, rounded down; it never steps */
    uint64_t value_bytes_max;
    struct rkv_geometry geometry;
    uint16_t socket_path_bytes;
    uint8_t depth;       /* no segment was deeper when this was sent */
    uint8_t wants_use;   /* 1 if the server evicts, and so wants hashes in RKV_FRAME_USE */
    uint8_t serves_rdma; /* enum rkv_rdma_service */
    uint8_t leased;      /* 1 in an etcd cluster: the map changes, and READs need a lease */
    uint8_t naming;      /* enum rkv_naming */
    uint8_t reserved;
    /* All 0 from a lone server. Any other's arena answers only for the slots of `shard`. A spare or
     * a replica has RKV_NO_SHARD, and like any member no epoch or map until there is a cluster. */
    uint32_t epoch;
    uint16_t map_bytes; /* of the text that common/cluster/map.h describes */
    uint16_t shard;     /* this server's place in it, from 0, or RKV_NO_SHARD */
    /* With RKV_NAMING_FOUND: the namespace's id, and its word in the life page. */
    uint32_t namespace_id, naming_word;
};
_Static_assert(sizeof(struct rkv_welcome) == 104, "wire format");

/* Lets a peer READ one slice. */
struct rkv_token {
    uint64_t address;
    uint64_t bytes;
    uint32_t rkey;
    uint32_t reserved;
};
_Static_assert(sizeof(struct rkv_token) == 24, "wire format");

/* Of the tokens for a whole arena. */
static inline size_t rkv_tokens_bytes(const struct rkv_geometry *geometry)
{
    return geometry->slice_count * sizeof(struct rkv_token);
}

struct rkv_scan_request {
    uint16_t from_bytes, before_bytes, cursor_bytes; /* each at most RKV_KEY_BYTES_MAX */
    uint16_t reserved;
};
_Static_assert(sizeof(struct rkv_scan_request) == 8, "wire format");
_Static_assert(sizeof(struct rkv_frame_header) + sizeof(struct rkv_scan_request) +
                       3 * (size_t)RKV_KEY_BYTES_MAX <=
                   RKV_FRAME_BYTES_MIN,
               "a SCAN is one frame");

#define RKV_SCAN_PAGE_BYTES_MAX ((size_t)4 << 20)

struct rkv_scan_item {
    uint64_t version;
    uint64_t ttl_ms;
    uint32_t value_bytes;
    uint16_t key_bytes;
    /* If 0, the value does not follow, and a client that wants it gets it. A damaged value is
     * listed so, and its GET fails with RKV_CORRUPT. */
    uint8_t has_value;
    uint8_t type; /* enum rkv_type */
};
_Static_assert(sizeof(struct rkv_scan_item) == 24, "wire format");

#define RKV_WATCH_PAGE_BYTES_MAX ((size_t)64 << 10)
#define RKV_WATCH_HOLD_MS 500

struct rkv_watch_item {
    uint64_t version;
    uint64_t ttl_ms;
    uint32_t value_bytes;
    uint16_t key_bytes;
    uint8_t kind; /* enum rkv_event_kind, but never RKV_EVENT_MISSED */
    uint8_t reserved;
};
_Static_assert(sizeof(struct rkv_watch_item) == 24, "wire format");

struct rkv_catalog_report {
    uint64_t room_bytes; /* what the quotas may add up to */
    uint32_t catalog_bytes;
    uint32_t refusal; /* enum rkv_status: what a change would meet just now */
};
_Static_assert(sizeof(struct rkv_catalog_report) == 16, "wire format");
_Static_assert(sizeof(struct rkv_frame_header) + RKV_CATALOG_BYTES_MAX <= RKV_FRAME_BYTES_MIN,
               "a catalog is one frame");

/* One server's. */
struct rkv_namespace_counts {
    uint64_t keys, bytes; /* in memory */
    uint64_t hits, misses, evictions;
    uint64_t emptied; /* 1 if it is dropped or a database that is not listed, and has no key here */
};
_Static_assert(sizeof(struct rkv_namespace_counts) == 48, "wire format");

/* Counts since the client's last report. */
struct rkv_use {
    uint64_t reads, hits, retries;
};
_Static_assert(sizeof(struct rkv_use) == 24, "wire format");

/* A client's one-sided reads. One with rings keeps these in the rings' memory, where the server
 * sees them even while the client is idle, and reports counts of 0. */
struct rkv_read_counts {
    _Atomic uint64_t hits, misses, retries;
};
_Static_assert(sizeof(struct rkv_read_counts) == 24, "wire format");

struct rkv_frame {
    struct rkv_frame_header header;
    struct rkv_bytes key, data; /* within the parsed bytes */
};

/* Parses the first frame of `input`, which then has header.bytes. RKV_PROTOCOL unless a whole
 * frame is there. It checks the framing alone. */
enum rkv_status rkv_frame_parse(struct rkv_bytes input, struct rkv_frame *frame,
                                struct rkv_error *error);

/* Writes header and key to `out`, setting the header's two lengths, and returns where the
 * `data_bytes` go. */
uint8_t *rkv_frame_begin(void *out, struct rkv_frame_header header, struct rkv_bytes key,
                         size_t data_bytes);

/* Takes the reply to a NAMESPACES apart. False if it is malformed. */
bool rkv_catalog_report_parse(struct rkv_bytes data, struct rkv_catalog_report *report,
                              struct rkv_catalog *catalog, struct rkv_bytes *counts);

/* RKV_UNSUPPORTED, saying which side to upgrade. The two versions differ. */
enum rkv_status rkv_fail_versions(struct rkv_error *error, uint64_t client, uint64_t server);

/* RKV_INVALID, with the limits, unless a key may have this length. */
enum rkv_status rkv_check_key(size_t key_bytes, struct rkv_error *error);

/* The same for the prefix of a deletion. */
enum rkv_status rkv_check_prefix(size_t prefix_bytes, struct rkv_error *error);

#endif
