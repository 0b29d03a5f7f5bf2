#include "server/frontend/redis/absent.h"

#include <strings.h>

#include "common/base/util.h"

#define NO_QUEUE "It stores strings and hashes, and is no queue; keep a Redis for these"

static const struct absent_group {
    const char *what, *why, *names;
} groups[] = {
    {"lists", NO_QUEUE,
     "blmove blmpop blpop brpop brpoplpush lindex linsert llen lmove lmpop lpop lpos lpush lpushx "
     "lrange lrem lset ltrim rpop rpoplpush rpush rpushx"},
    {"sets", NO_QUEUE,
     "sadd scard sdiff sdiffstore sinter sintercard sinterstore sismember smembers smismember "
     "smove spop srandmember srem sscan sunion sunionstore"},
    {"sorted sets", NO_QUEUE,
     "bzmpop bzpopmax bzpopmin zadd zcard zcount zdiff zdiffstore zincrby zinter zintercard "
     "zinterstore zlexcount zmpop zmscore zpopmax zpopmin zrandmember zrange zrangebylex "
     "zrangebyscore zrangestore zrank zrem zremrangebylex zremrangebyrank zremrangebyscore "
     "zrevrange zrevrangebylex zrevrangebyscore zrevrank zscan zscore zunion zunionstore "
     "geoadd geodist geohash geopos georadius georadius_ro georadiusbymember "
     "georadiusbymember_ro geosearch geosearchstore"},
    {"lists or sets", NO_QUEUE, "sort sort_ro"},
    {"streams", NO_QUEUE,
     "xack xadd xautoclaim xclaim xdel xgroup xinfo xlen xpending xrange xread xreadgroup "
     "xrevrange xsetid xtrim"},
    {"pub/sub", "It is no queue; `kvctl watch` follows the changes of keys",
     "psubscribe publish pubsub punsubscribe spublish ssubscribe subscribe sunsubscribe "
     "unsubscribe"},
};

static bool is_among(struct rkv_bytes name, const char *names)
{
    while (*names) {
        size_t bytes = strcspn(names, " ");
        if (bytes == name.size && strncasecmp(names, name.data, bytes) == 0)
            return true;
        names += bytes + (names[bytes] == ' ');
    }
    return false;
}

/* It begins as for any unknown command, which is what libraries look for. */
bool rkv_describe_absent(struct rkv_bytes name, struct rkv_error *error)
{
    for (const struct absent_group *group = groups; group < groups + RKV_COUNT(groups); group++)
        if (is_among(name, group->names)) {
            rkv_fail(error, RKV_UNSUPPORTED, "ERR unknown command '%.*s': rdmakv has no %s. %s",
                     (int)name.size, (const char *)name.data, group->what, group->why);
            return true;
        }
    return false;
}
