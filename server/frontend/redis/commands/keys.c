/* Commands about keys, whatever their values. */
#include "server/frontend/redis/commands/handlers.h"
#include "server/frontend/redis/databases.h"

void rkv_run_del(struct rkv_command *command)
{
    int64_t deleted = 0;
    for (size_t i = 1; i < command->count; i++) {
        struct rkv_transaction_key *key = rkv_command_find(command, i);
        if (key)
            rkv_key_delete(key);
        deleted += key != NULL;
    }
    rkv_reply_integer(command->out, deleted);
}

static void answer_del(struct rkv_resp_call *call, struct rkv_output *out)
{
    rkv_reply_integer(out, call->transaction.request.status == RKV_OK);
}

bool rkv_quick_del(struct rkv_command *command)
{
    if (command->count > 2 || !rkv_key_fits(command->words[1]))
        return false;
    struct rkv_resp_call *call =
        rkv_resp_call_open(command->client, RKV_REQUEST_DELETE, command->words[1]);
    if (call) {
        call->answer = answer_del;
        rkv_resp_call_start(call);
    }
    return true;
}

void rkv_run_exists(struct rkv_command *command)
{
    int64_t found = 0;
    for (size_t i = 1; i < command->count; i++)
        found += rkv_command_find(command, i) != NULL;
    rkv_reply_integer(command->out, found);
}

void rkv_run_type(struct rkv_command *command)
{
    const struct rkv_transaction_key *key = rkv_command_find(command, 1);
    rkv_reply_status(command->out, !key                               ? "none"
                                   : key->value.type == RKV_TYPE_HASH ? "hash"
                                                                      : "string");
}

/* For RENAME too. The destination's value is only overwritten. */
enum rkv_need rkv_need_of_copy(const struct rkv_command *command, size_t index)
{
    (void)command;
    return index == 1 ? RKV_NEED_VALUE : RKV_NEED_STATE;
}

void rkv_run_rename(struct rkv_command *command)
{
    bool only_new = command->spec->flags & RKV_COMMAND_IF_NEW;
    struct rkv_transaction_key *from = rkv_command_find(command, 1);
    struct rkv_transaction_key *to = rkv_command_key(command, 2);
    if (!from) {
        rkv_reply_error(command->out, "ERR no such key");
        return;
    }
    bool moves = from != to && !(only_new && to->exists);
    if (moves) {
        command->status = rkv_key_copy(&command->call->transaction, from, to);
        rkv_key_delete(from);
    }
    if (only_new)
        rkv_reply_integer(command->out, moves);
    else
        rkv_reply_ok(command->out);
}

#define SAME_KEY "ERR source and destination objects are the same"

/* Returns false at a word that is wrong, and sets *wrong to it if it is a database's number. */
static bool read_copy(const struct rkv_command *command, bool *replaces, unsigned *database,
                      size_t *wrong)
{
    for (size_t i = 3; i < command->count; i++) {
        if (rkv_word_is(command->words[i], "replace")) {
            *replaces = true;
        } else if (!rkv_word_is(command->words[i], "db") || ++i == command->count) {
            return false;
        } else if (!rkv_parse_database(command->words[i], database)) {
            *wrong = i;
            return false;
        }
    }
    return true;
}

bool rkv_store_keys_of_copy(struct rkv_command *command, struct rkv_stored_words *stored)
{
    unsigned database = command->database;
    read_copy(command, &(bool){false}, &database, &(size_t){0});
    return rkv_command_store_across(command, stored, 2, database);
}

void rkv_run_copy(struct rkv_command *command)
{
    bool replaces = false;
    unsigned database;
    size_t wrong = 0;
    if (!read_copy(command, &replaces, &database, &wrong)) {
        if (wrong)
            rkv_command_read_database(command, wrong, &database);
        else
            rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
        return;
    }
    if (rkv_bytes_equal(command->words[1], command->words[2])) {
        rkv_reply_error(command->out, SAME_KEY);
        return;
    }
    const struct rkv_transaction_key *from = rkv_command_find(command, 1);
    struct rkv_transaction_key *to = rkv_command_key(command, 2);
    bool copies = from && (replaces || !to->exists);
    if (copies)
        command->status = rkv_key_copy(&command->call->transaction, from, to);
    rkv_reply_integer(command->out, copies);
}

void rkv_run_move(struct rkv_command *command)
{
    unsigned database;
    if (!rkv_command_read_database(command, 2, &database))
        return;
    if (database == command->database) {
        rkv_reply_error(command->out, SAME_KEY);
        return;
    }
    struct rkv_transaction_key *from = rkv_command_find(command, 1);
    struct rkv_transaction_key *to = rkv_command_key(command, 3);
    /* It may be too long for the other database, or begin with the mark. */
    if (from && !to) {
        rkv_command_refuse_key(command, 3);
        return;
    }
    bool moves = from && !to->exists;
    if (moves) {
        command->status = rkv_key_copy(&command->call->transaction, from, to);
        rkv_key_delete(from);
    }
    rkv_reply_integer(command->out, moves);
}

/* MOVE runs with one more word: its key again, as the other database stores it. */
bool rkv_store_keys_of_move(struct rkv_command *command, struct rkv_stored_words *stored)
{
    static const struct rkv_command_spec with_target = {"move",
                                                        3,
                                                        RKV_COMMAND_WRITES,
                                                        rkv_run_move,
                                                        .first_key = 1,
                                                        .last_key = 3,
                                                        .key_step = 2,
                                                        .need = RKV_NEED_VALUE,
                                                        .need_of = rkv_need_of_copy};
    const struct rkv_bytes *sent = command->words, words[] = {sent[0], sent[1], sent[2], sent[1]};
    struct rkv_command longer = *command;
    unsigned database = command->database;
    rkv_parse_database(sent[2], &database);
    longer.spec = &with_target;
    longer.words = words;
    longer.count = RKV_COUNT(words);
    if (!rkv_command_store_across(&longer, stored, 3, database))
        return false;
    *command = longer;
    return true;
}
