/* What kvctl's commands share. To add one, write its function and give it a row in commands.c. */
#ifndef RKV_KVCTL_COMMAND_H
#define RKV_KVCTL_COMMAND_H

#include "client/tools/shared/options.h"
#include "client/tools/shared/tls.h"

enum rkv_ctl_option {
    RKV_CTL_TTL,
    RKV_CTL_KEEP_TTL,
    RKV_CTL_FOR,
    RKV_CTL_RENEW,
    RKV_CTL_FILE,
    RKV_CTL_IF_ABSENT,
    RKV_CTL_IF_PRESENT,
    RKV_CTL_IF_VERSION,
    RKV_CTL_IF_CHANGED,
    RKV_CTL_OFFSET,
    RKV_CTL_LENGTH,
    RKV_CTL_OUTPUT,
    RKV_CTL_WITH_VERSION,
    RKV_CTL_PREFIX,
    RKV_CTL_FROM,
    RKV_CTL_AFTER,
    RKV_CTL_BEFORE,
    RKV_CTL_LIMIT,
    RKV_CTL_CURSOR,
    RKV_CTL_KEYS_ONLY,
    RKV_CTL_OWN,
    RKV_CTL_INTERVAL,
    RKV_CTL_NO_WAIT,
    RKV_CTL_FROM_LINE,
    RKV_CTL_PARTIAL,
    RKV_CTL_FOLLOW,
    RKV_CTL_DELETE,
    RKV_CTL_SKIP_UNSUPPORTED,
    RKV_CTL_DB,
    RKV_CTL_SOURCE_PASSWORD_FILE,
    RKV_CTL_SOURCE_CA_FILE,
    RKV_CTL_SOURCE_CERT_FILE,
    RKV_CTL_SOURCE_KEY_FILE,
    RKV_CTL_SOURCE_SERVER_NAME,
    RKV_CTL_MEMORY,
    RKV_CTL_REPLICAS,
    RKV_CTL_LEASE_MS,
    RKV_CTL_TO,
    RKV_CTL_SHARD,
    RKV_CTL_SLOTS,
    RKV_CTL_CANCEL,
    RKV_CTL_FORCE,
    RKV_CTL_JSON,
    RKV_CTL_WAIT,
    RKV_CTL_HELP,
    RKV_CTL_OPTIONS,
};

/* Those that go before a command. */
enum rkv_ctl_program_option {
    RKV_CTL_PROGRAM_SERVER,
    RKV_CTL_PROGRAM_SECRET_FILE,
    RKV_CTL_PROGRAM_TLS,
    RKV_CTL_PROGRAM_TIMEOUT = RKV_CTL_PROGRAM_TLS + RKV_TLS_OPTIONS,
    RKV_CTL_PROGRAM_ESCAPES,
    RKV_CTL_PROGRAM_HELP,
    RKV_CTL_PROGRAM_VERSION,
    RKV_CTL_PROGRAM_OPTIONS
};

struct rkv_ctl {
    const char *url;
    bool url_given; /* by the option or the environment */
    struct rkv_options connection;
    struct rkv_client *client;
    bool line_mode;   /* commands come from standard input, and answers are framed */
    int output_errno; /* why standard output failed, or 0 */

    /* Of the command that is running. */
    struct rkv_word *operands;
    size_t operand_count;
    struct rkv_option_value options[RKV_CTL_OPTIONS];
    bool answered; /* its closing line is written */
    struct rkv_error error;
};

/* commands.c */

/* Runs a command and finishes its answer. Returns the exit status. */
int rkv_ctl_execute(struct rkv_ctl *ctl, struct rkv_word *words, size_t count);
void rkv_ctl_print_commands(FILE *out);

/* connect.c */
enum rkv_status rkv_ctl_connect(struct rkv_ctl *ctl);

/* options.c */
extern const struct rkv_option rkv_ctl_options[RKV_CTL_OPTIONS];
const struct rkv_option *rkv_ctl_option(enum rkv_ctl_option option);
extern const struct rkv_option_set rkv_ctl_program_options;

/* line_mode.c: returns the exit status. */
int rkv_ctl_serve_lines(struct rkv_ctl *ctl);

/* answer.c. An answer is any number of items, and then at most one result. */

struct rkv_number_text {
    char text[24];
};

struct rkv_number_text rkv_number_text(uint64_t number);
struct rkv_bytes rkv_text_bytes(const char *text);
void rkv_ctl_item(struct rkv_ctl *ctl, const struct rkv_bytes *fields, size_t count);
void rkv_ctl_named_item(struct rkv_ctl *ctl, const char *name, const char *text);
void rkv_ctl_result(struct rkv_ctl *ctl, const struct rkv_bytes *fields, size_t count);
void rkv_ctl_text_result(struct rkv_ctl *ctl, const char *text);

/* Keeps the cause if a write to standard output has just failed, before errno changes. */
void rkv_ctl_note_output(struct rkv_ctl *ctl);

/* "ok", "miss", "unmet", "unchanged" or "error". */
const char *rkv_ctl_verdict(enum rkv_status status);
bool rkv_ctl_is_error(enum rkv_status status);

/* Passes on the status of a library call, keeping its cause. */
enum rkv_status rkv_ctl_check(struct rkv_ctl *ctl, enum rkv_status status);

/* Closes and flushes the answer. Returns the exit status. */
int rkv_ctl_finish(struct rkv_ctl *ctl, enum rkv_status status);

/* The commands. An error leaves its cause in ctl->error. */
typedef enum rkv_status rkv_ctl_command(struct rkv_ctl *ctl);

/* key_commands.c */
rkv_ctl_command rkv_ctl_put, rkv_ctl_get, rkv_ctl_del, rkv_ctl_exists, rkv_ctl_stat, rkv_ctl_incr,
    rkv_ctl_decr, rkv_ctl_expire, rkv_ctl_persist, rkv_ctl_ttl, rkv_ctl_mput, rkv_ctl_mget,
    rkv_ctl_mdel, rkv_ctl_mexists, rkv_ctl_mexpire, rkv_ctl_leading, rkv_ctl_pin, rkv_ctl_unpin;
/* hash_commands.c */
rkv_ctl_command rkv_ctl_get_hash, rkv_ctl_put_hash;
/* prefix_command.c */
rkv_ctl_command rkv_ctl_del_prefix;
/* scan_commands.c */
rkv_ctl_command rkv_ctl_scan, rkv_ctl_keys;
/* rkv_scan_next(), but it passes keys with damaged values, naming each on standard error and
 * counting it in *damaged. */
enum rkv_status rkv_ctl_next_readable(struct rkv_ctl *ctl, struct rkv_scan *scan,
                                      struct rkv_bytes *key, struct rkv_result *item,
                                      uint64_t *damaged);
/* RKV_CORRUPT, saying how many keys were left out, unless none was. */
enum rkv_status rkv_ctl_check_damaged(struct rkv_ctl *ctl, uint64_t damaged);
/* Lists a packed hash. The caller frees *fields, after a failure too. */
enum rkv_status rkv_ctl_unpack(struct rkv_bytes packed, struct rkv_field **fields, size_t *count,
                               struct rkv_error *error);
/* server_commands.c */
rkv_ctl_command rkv_ctl_ping, rkv_ctl_flush, rkv_ctl_stats, rkv_ctl_backup;
/* control_commands.c */
rkv_ctl_command rkv_ctl_config, rkv_ctl_slowlog, rkv_ctl_commands;
extern const char rkv_ctl_config_help[];
/* cluster/cluster.c */
rkv_ctl_command rkv_ctl_cluster;
extern const char rkv_ctl_cluster_help[];
/* namespace_command.c */
rkv_ctl_command rkv_ctl_namespace;
extern const char rkv_ctl_namespace_help[];
/* top/top.c */
rkv_ctl_command rkv_ctl_top;
/* watch.c */
rkv_ctl_command rkv_ctl_watch;
/* dump.c and load.c */
rkv_ctl_command rkv_ctl_dump, rkv_ctl_load;
/* import/import.c */
rkv_ctl_command rkv_ctl_import;
extern const char rkv_ctl_import_help[];
/* doctor/doctor.c */
rkv_ctl_command rkv_ctl_doctor;

#endif
