/* kvctl import. docs/reference/import.md is its manual. */
#include <stdlib.h>
#include <strings.h>

#include "client/tools/kvctl/import/file.h"
#include "client/tools/kvctl/import/live.h"
#include "client/tools/shared/progress.h"
#include "common/auth/secret.h"

const char rkv_ctl_import_help[] =
    "SOURCE is an RDB file, - for one on standard input, or a running Redis, Valkey or Redis\n"
    "Cluster: redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS. The password may\n"
    "also be in $REDISCLI_AUTH. Nothing is written to the source.\n"
    "\n"
    "Strings and hashes come with their TTLs, and replace keys of the same name. Database 0 goes\n"
    "to the namespace default, and database N to dbN.\n"
    "\n"
    "With --follow, wait for \"caught up\", stop the source's writers, and press Ctrl-C.\n\n";

static enum rkv_status check_options(struct rkv_ctl *ctl, bool live)
{
    /* The library would quote it, with any password. */
    if (strstr(ctl->url, "://") &&
        (strncasecmp(ctl->url, "redis", 5) == 0 || strncasecmp(ctl->url, "valkey", 6) == 0))
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "-s takes rdmakv's address; the source's goes after the word import");
    for (unsigned option = 0; !live && option < RKV_CTL_OPTIONS; option++)
        if (ctl->options[option].given && option != RKV_CTL_DB &&
            option != RKV_CTL_SKIP_UNSUPPORTED)
            return rkv_fail(&ctl->error, RKV_INVALID,
                            "%s needs a running server as the source, such as redis://HOST:PORT",
                            rkv_ctl_option(option)->name);
    if (ctl->line_mode && ctl->options[RKV_CTL_FOLLOW].given)
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "--follow runs until it is stopped, so it cannot be among other commands");
    if (ctl->line_mode && rkv_word_is(ctl->operands[0], "-"))
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "import needs a FILE while commands come from standard input");
    return RKV_OK;
}

static enum rkv_status choose_database(struct rkv_import_target *target,
                                       const struct rkv_redis_address *address)
{
    const struct rkv_option_value *option = &target->ctl->options[RKV_CTL_DB];
    if (option->given && address->has_database && option->number != address->database)
        return rkv_fail(&target->ctl->error, RKV_INVALID,
                        "--db and the source's address name different databases");
    target->only_database = option->given           ? option->number
                            : address->has_database ? address->database
                                                    : RKV_IMPORT_ALL_DATABASES;
    return RKV_OK;
}

static void print_count(struct rkv_ctl *ctl, const char *name, uint64_t count)
{
    if (count)
        rkv_ctl_named_item(ctl, name, rkv_number_text(count).text);
}

static enum rkv_status conclude(struct rkv_import_target *target, enum rkv_status status)
{
    struct rkv_ctl *ctl = target->ctl;
    if (!rkv_ctl_is_error(status) && rkv_import_must_stop(target)) {
        rkv_import_tally_print(&target->refused, "rdmakv cannot hold these keys:");
        status = rkv_fail(&ctl->error, RKV_UNSUPPORTED,
                          "remove or convert the keys above, or give --skip-unsupported to go "
                          "without them");
    }
    if (rkv_ctl_is_error(status)) {
        struct rkv_error cause = ctl->error;
        if (!target->has_written)
            return rkv_fail(&ctl->error, status, "%.440s. Nothing was imported.", cause.text);
        if (target->deleted)
            return rkv_fail(&ctl->error, status,
                            "%.400s. The keys copied so far stay, and %s were deleted.", cause.text,
                            rkv_number_text(target->deleted).text);
        return rkv_fail(&ctl->error, status, "%.440s. The keys copied so far stay.", cause.text);
    }
    if (target->refused.count)
        rkv_import_tally_print(&target->refused, "these keys were skipped:");
    rkv_progress_clear();
    rkv_ctl_named_item(ctl, "imported", rkv_number_text(target->stored).text);
    print_count(ctl, "updated", target->updated);
    print_count(ctl, "deleted", target->deleted);
    print_count(ctl, "expired", target->expired);
    print_count(ctl, "skipped", target->refused.count);
    return status;
}

static enum rkv_status import_file(struct rkv_import_target *target, const char *path)
{
    bool restarted = false;
    enum rkv_status status = rkv_import_file(target, path);
    if (status == RKV_OK && target->has_written)
        status = rkv_import_target_check(target, &restarted);
    if (status == RKV_OK && restarted)
        return rkv_fail(&target->ctl->error, RKV_UNAVAILABLE,
                        "the server may have restarted and forgotten keys; import again");
    return status;
}

static enum rkv_status import(struct rkv_import_target *target, struct rkv_redis_address *address)
{
    struct rkv_ctl *ctl = target->ctl;
    bool live = strstr(ctl->operands[0].text, "://") != NULL;
    enum rkv_status status = live ? rkv_redis_address_parse(ctl, address) : RKV_OK;
    if (status == RKV_OK)
        status = check_options(ctl, live);
    if (status == RKV_OK)
        status = choose_database(target, address);
    if (status == RKV_OK)
        status = rkv_import_target_open(target);
    if (status != RKV_OK)
        return status;
    return conclude(target, live ? rkv_import_live(target, address)
                                 : import_file(target, ctl->operands[0].text));
}

enum rkv_status rkv_ctl_import(struct rkv_ctl *ctl)
{
    struct rkv_import_target *target = calloc(1, sizeof *target);
    if (!target)
        return rkv_import_no_memory(&ctl->error);
    target->ctl = ctl;
    target->skips = ctl->options[RKV_CTL_SKIP_UNSUPPORTED].given;
    target->mirrors = ctl->options[RKV_CTL_FOLLOW].given || ctl->options[RKV_CTL_DELETE].given;
    struct rkv_redis_address address = {0};
    enum rkv_status status = import(target, &address);
    rkv_secret_wipe(&address, sizeof address);
    rkv_import_target_close(target);
    free(target);
    return status;
}
