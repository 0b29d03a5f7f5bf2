#include "server/frontend/redis/queue.h"

#include <stdlib.h>

size_t rkv_queued_bytes(const struct rkv_command *command)
{
    size_t bytes = sizeof(struct rkv_queued) + command->count * sizeof(struct rkv_bytes);
    for (size_t i = 0; i < command->count; i++)
        bytes += command->words[i].size;
    return bytes;
}

void rkv_queue_put(struct rkv_command_queue *queue, const struct rkv_command *command,
                   struct rkv_queued *queued)
{
    *queued = (struct rkv_queued){
        .spec = command->spec, .count = command->count, .database = command->database};
    uint8_t *at = (uint8_t *)&queued->words[command->count];
    for (size_t i = 0; i < command->count; at += command->words[i++].size) {
        rkv_copy(at, command->words[i]);
        queued->words[i] = (struct rkv_bytes){at, command->words[i].size};
    }
    *(queue->last ? &queue->last->next : &queue->first) = queued;
    queue->last = queued;
    queue->count++;
    queue->bytes += (uint64_t)(at - (uint8_t *)queued);
    queue->writes |= rkv_spec_may_write(command->spec);
    queue->has_scripts |= rkv_spec_runs_script(command->spec);
    queue->copies_values |= command->spec->need == RKV_NEED_VALUE;
    RKV_KEYS_EACH (i, command)
        queue->keys++;
}

bool rkv_queue_add(struct rkv_command_queue *queue, const struct rkv_command *command)
{
    struct rkv_queued *queued = malloc(rkv_queued_bytes(command));
    if (queued)
        rkv_queue_put(queue, command, queued);
    return queued;
}

void rkv_queue_clear(struct rkv_command_queue *queue, struct rkv_engine *engine)
{
    rkv_watched_clear(&queue->watched, engine);
    for (struct rkv_queued *queued; (queued = queue->first);) {
        queue->first = queued->next;
        free(queued);
    }
    *queue = (struct rkv_command_queue){0};
}
