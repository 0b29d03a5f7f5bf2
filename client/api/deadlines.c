/* Ending the batches whose time has run out. */
#include "client/api/client.h"

static void expire(struct rkv_client *client, struct rkv_client_batch *batch)
{
    /* A node at a time, and judged first, since ending a task may cost it its connection. */
    for (size_t i = 0; i < batch->task_count; i++) {
        if (batch->tasks[i].ended)
            continue;
        const struct rkv_node *node = batch->tasks[i].node;
        struct rkv_error why;
        enum rkv_status status =
            rkv_router_explain_timeout(&client->router, node, batch->timeout_ms, &why);
        for (size_t j = i; j < batch->task_count; j++) {
            if (!batch->tasks[j].ended && batch->tasks[j].node == node)
                rkv_router_abandon(&batch->tasks[j], status, &why);
        }
    }
}

void rkv_expire_batches(struct rkv_client *client, uint64_t now_ns)
{
    /* Ending one batch can end others, so always look at the list's head again. */
    while (!rkv_list_empty(&client->running)) {
        struct rkv_client_batch *batch = rkv_batch_of(client->running.next);
        if (batch->group.deadline_ns > now_ns)
            return;
        expire(client, batch);
        if (batch == &client->blocking)
            rkv_list_remove(&batch->group.link);
    }
}
