/* The options of the commands, and those that go before a command. */
#include "client/tools/kvctl/command.h"
#include "client/tools/shared/environment.h"

const struct rkv_option rkv_ctl_options[RKV_CTL_OPTIONS] = {
    [RKV_CTL_TTL] = {"--ttl", "TIME", "expire after this long (a counter: only a new one)",
                     RKV_OPTION_DURATION, .min = 1},
    [RKV_CTL_KEEP_TTL] = {"--keep-ttl", .help = "leave the key's expiry as it is"},
    [RKV_CTL_FOR] = {"--for", "TIME", "how long the pin lasts, up to 24h", RKV_OPTION_DURATION,
                     .min = 1, .max = RKV_PIN_MS_MAX},
    [RKV_CTL_RENEW] = {"--renew", "TIME", "give this TTL to hits with under half of it left",
                       RKV_OPTION_DURATION, .min = 1},
    [RKV_CTL_FILE] = {"--file", "FILE", "take the value from this file", .kind = RKV_OPTION_TEXT},
    [RKV_CTL_IF_ABSENT] = {"--if-absent", .help = "only if the key does not exist"},
    [RKV_CTL_IF_PRESENT] = {"--if-present", .help = "only if the key exists"},
    [RKV_CTL_IF_VERSION] = {"--if-version", "VERSION", "only if the key has this version",
                            RKV_OPTION_COUNT, .min = 1},
    [RKV_CTL_IF_CHANGED] = {"--if-changed", "VERSION", "only if the key has another version",
                            .kind = RKV_OPTION_COUNT},
    [RKV_CTL_OFFSET] = {"--offset", "SIZE", "start at this byte", .kind = RKV_OPTION_SIZE},
    [RKV_CTL_LENGTH] = {"--length", "SIZE", "at most this many bytes", .kind = RKV_OPTION_SIZE},
    [RKV_CTL_OUTPUT] = {"--output", "FILE", "write the value to this file",
                        .kind = RKV_OPTION_TEXT},
    [RKV_CTL_WITH_VERSION] = {"--with-version",
                              .help = "print the version (for get: then the value, as a word)"},
    [RKV_CTL_PREFIX] = {"--prefix", "TEXT", "only keys that begin so", .kind = RKV_OPTION_TEXT},
    [RKV_CTL_FROM] = {"--from", "KEY", "start at this key", .kind = RKV_OPTION_TEXT},
    [RKV_CTL_AFTER] = {"--after", "KEY", "start after this key, such as a page's last",
                       .kind = RKV_OPTION_TEXT},
    [RKV_CTL_BEFORE] = {"--before", "KEY", "stop before this key", .kind = RKV_OPTION_TEXT},
    [RKV_CTL_LIMIT] = {"--limit", "N", "stop after N (keys: about N, and print a cursor)",
                       RKV_OPTION_COUNT, .min = 1},
    [RKV_CTL_CURSOR] = {"--cursor", "CURSOR", "go on where a --limit stopped",
                        .kind = RKV_OPTION_TEXT},
    [RKV_CTL_KEYS_ONLY] = {"--keys-only", .help = "leave out the values"},
    [RKV_CTL_OWN] = {"--own", .help = "only this client's counts, without asking the server"},
    [RKV_CTL_INTERVAL] = {"--interval", "TIME", "between updates; default 1s", RKV_OPTION_DURATION,
                          .min = 50, .max = 3600000},
    [RKV_CTL_NO_WAIT] = {"--no-wait", .help = "return as soon as the work has begun"},
    [RKV_CTL_FROM_LINE] = {"--from-line", "N", "skip the lines before this one", RKV_OPTION_COUNT,
                           .min = 1},
    [RKV_CTL_PARTIAL] = {"--partial", .help = "accept a dump that lacks lines, or is empty"},
    [RKV_CTL_MEMORY] = {"--memory", "SIZE", "what no other namespace can take from it",
                        .kind = RKV_OPTION_SIZE},
    [RKV_CTL_REPLICAS] = {"--replicas", "N",
                          "to a shard; create: default 1; remove and rebalance: accept this few",
                          .kind = RKV_OPTION_TEXT},
    [RKV_CTL_LEASE_MS] = {"--lease-ms", "N", "create: how long a primary's lease is; default 1500",
                          .kind = RKV_OPTION_TEXT},
    [RKV_CTL_TO] = {"--to", "SHARD", "the shard that gains the replica or the slots",
                    .kind = RKV_OPTION_TEXT},
    [RKV_CTL_SHARD] = {"--shard", "SHARD", "remove: the shard, by its number",
                       .kind = RKV_OPTION_TEXT},
    [RKV_CTL_SLOTS] = {"--slots", "A-B", "rebalance: the slots to move", .kind = RKV_OPTION_TEXT},
    [RKV_CTL_CANCEL] = {"--cancel", .help = "rebalance: give up the planned moves"},
    [RKV_CTL_FORCE] = {"--force", .help = "failover: when all that were in sync are gone; may "
                                          "lose writes"},
    [RKV_CTL_JSON] = {"--json", .help = "print the status or the list as JSON"},
    [RKV_CTL_WAIT] = {"--wait", "TIME",
                      "give up after this long with no progress; makes status wait",
                      .kind = RKV_OPTION_DURATION},
    [RKV_CTL_HELP] = {"--help", .help = "show this help", .letter = 'h'},
};

const struct rkv_option *rkv_ctl_option(enum rkv_ctl_option option)
{
    return &rkv_ctl_options[option];
}

static const struct rkv_option program_options[RKV_CTL_PROGRAM_OPTIONS] = {
    [RKV_CTL_PROGRAM_SERVER] = {"--server", "URL", "default: $RDMAKV_URL, or " RKV_DEFAULT_URL,
                                RKV_OPTION_TEXT, .letter = 's'},
    [RKV_CTL_PROGRAM_SECRET_FILE] = {"--secret-file", "FILE",
                                     "holds the secret; default: $RDMAKV_SECRET_FILE",
                                     .kind = RKV_OPTION_TEXT},
    RKV_TLS_OPTION_ROWS(RKV_CTL_PROGRAM_TLS),
    [RKV_CTL_PROGRAM_TIMEOUT] = {"--timeout", "TIME", "of each call; default 10s",
                                 RKV_OPTION_DURATION, 't', 1, UINT32_MAX},
    [RKV_CTL_PROGRAM_ESCAPES] = {"--escapes",
                                 .help = "decode \\xHH, \\n, \\r, \\t, \\\" and \\\\ in arguments",
                                 .letter = 'e'},
    [RKV_CTL_PROGRAM_HELP] = {"--help", .help = "show this help", .letter = 'h'},
    [RKV_CTL_PROGRAM_VERSION] = {"--version", .help = "show the release"},
};

const struct rkv_option_set rkv_ctl_program_options = {program_options, RKV_CTL_PROGRAM_OPTIONS,
                                                       UINT64_MAX, .leading = true};
