/* What the commands of hashes share. */
#ifndef RKV_SERVER_RESP_HASH_H
#define RKV_SERVER_RESP_HASH_H

#include "server/engine/hash.h"
#include "server/frontend/redis/commands/commands.h"

/* The hash of a command's key. One that does not exist has no fields. */
struct rkv_hash_view {
    const struct rkv_value *value;
    struct rkv_hash hash;
};

/* False once it has replied with an error. */
static inline bool rkv_view_open(struct rkv_command *command, struct rkv_hash_view *view)
{
    const struct rkv_transaction_key *key = command->peeked ? NULL : rkv_command_find(command, 1);
    *view = (struct rkv_hash_view){.value = key ? &key->value : command->peeked};
    if (view->value && view->value->type != RKV_TYPE_HASH)
        rkv_reply_error(command->out, RKV_WRONGTYPE);
    else if (view->value && view->value->size &&
             rkv_hash_open(&view->hash, rkv_value_source(view->value)) != RKV_OK)
        rkv_reply_error(command->out, "ERR " RKV_HASH_MALFORMED);
    else
        return true;
    return false;
}

/* Finds the field that word `index` names. If the hash is malformed, the whole reply fails. */
static inline bool rkv_view_find(struct rkv_command *command, struct rkv_hash_view *view,
                                 size_t index, struct rkv_hash_entry *entry)
{
    enum rkv_status status = rkv_hash_find(&view->hash, command->words[index], entry);
    command->out->failed |= status == RKV_CORRUPT;
    return status == RKV_OK;
}

/* Replies with a name or a value. A short one is copied, so that it does not pin the whole hash. */
static inline void rkv_reply_part(struct rkv_command *command, const struct rkv_hash_view *view,
                                  uint32_t start, uint32_t end)
{
    if (start >= view->hash.source.start || rkv_is_long(end - start)) {
        rkv_reply_value(command->out, view->value, start, end - start);
        return;
    }
    rkv_reply_bulk_head(command->out, end - start);
    for (uint64_t at = start; at < end;) {
        struct rkv_bytes run = rkv_hash_run(&view->hash, at, end);
        rkv_reply_raw(command->out, run);
        at += run.size;
    }
    rkv_reply_raw(command->out, rkv_word("\r\n"));
}

/* hash_pages.c */
rkv_run_fn rkv_run_hscan, rkv_run_hrandfield;

#endif
