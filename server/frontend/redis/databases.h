/* Redis's databases, which are namespaces. Just before a command runs, the words that name its keys
 * are replaced by those keys as they are stored, so that no handler needs to know. */
#ifndef RKV_SERVER_RESP_DATABASES_H
#define RKV_SERVER_RESP_DATABASES_H

#include <stdlib.h>

#include "server/frontend/redis/call.h"

/* The memory of a command's new words. */
struct rkv_stored_words {
    void *heap; /* if they do not fit `space` */
    struct rkv_bytes space[32];
};

/* Stores its keys in its database, but word `index` in `other`; with 0, no word. The array of
 * words is always a new one. Returns false once it has replied with an error. */
bool rkv_command_store_across(struct rkv_command *command, struct rkv_stored_words *stored,
                              size_t index, unsigned other);

static inline bool rkv_command_is_stored_as_sent(const struct rkv_command *command)
{
    const struct rkv_command_spec *spec = command->spec;
    if (!spec->first_key)
        return true;
    if (command->database || spec->store_keys)
        return false;
    if (spec->last_key == spec->first_key)
        return !rkv_key_is_marked(command->words[spec->first_key]);
    RKV_KEYS_EACH (i, command)
        if (rkv_key_is_marked(command->words[i]))
            return false;
    return true;
}

/* Every command passes this once, before it runs. It may change the command's words, count and
 * spec, and returns false once it has replied with an error. Free `stored` in either case. */
static inline bool rkv_command_store_keys(struct rkv_command *command,
                                          struct rkv_stored_words *stored)
{
    stored->heap = NULL;
    if (rkv_command_is_stored_as_sent(command))
        return true;
    return command->spec->store_keys ? command->spec->store_keys(command, stored)
                                     : rkv_command_store_across(command, stored, 0, 0);
}

static inline void rkv_stored_words_free(struct rkv_stored_words *stored)
{
    if (stored->heap)
        free(stored->heap);
}

/* The same for all that the client has queued, when its EXEC comes. A failure leaves the queue fit
 * only to be discarded. */
bool rkv_multi_store_keys(struct rkv_command *exec);

/* One key of the client's database, as it is stored. Empty if no key can be so. */
struct rkv_bytes rkv_client_stored_key(const struct rkv_resp_client *client, struct rkv_bytes key,
                                       struct rkv_stored_key *space);

/* The id of a database's namespace. Returns false once it has replied with an error. */
bool rkv_command_find_database(struct rkv_command *command, unsigned database, uint32_t *id);

/* Whether it is cheaply known that the namespace has no key. */
bool rkv_database_is_unused(const struct rkv_engine *engine, uint32_t id);

/* Counts the namespace's keys in memory, with any that have lately expired. Returns whether that is
 * all of them. */
bool rkv_database_count(struct rkv_engine *engine, uint32_t id, struct rkv_namespace_tally *tally);

void rkv_client_select(struct rkv_resp_client *client, unsigned database);

/* Around a client's turn: the reads that its worker counts in between are of its database. */
static inline void rkv_client_mark_reads(struct rkv_resp_client *client)
{
    client->marked_hits = client->base.context->meter.hits;
    client->marked_misses = client->base.context->meter.misses;
}
void rkv_client_count_reads(struct rkv_resp_client *client);

/* The connection's is_renamed(). */
bool rkv_client_delays_swap(struct rkv_connection *connection);

#endif
