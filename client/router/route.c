/* Giving a task to the node that has its key, or holding it until that is known. */
#include "client/router/router.h"

void rkv_router_start(struct rkv_router *router, struct rkv_client_task *task,
                      struct rkv_node *node)
{
    if (router->follows) {
        rkv_follow_start(router, task, node);
        return;
    }
    if (node) {
        rkv_node_start(node, task);
        return;
    }
    if (!router->map) {
        rkv_router_hold(router, task);
        return;
    }
    rkv_list_init(&task->link);
    rkv_list_init(&task->order);
    struct rkv_error why;
    unsigned slot = rkv_slot_of(task->op->key);
    rkv_fail(&why, RKV_WRONG_SHARD,
             "slot %u belongs to %s, and %s reaches one server alone; for the whole cluster, use "
             "rkv://HOST:PORT",
             slot, router->map->shards[router->map->owners[slot]].name, router->nodes[0]->url.text);
    rkv_task_end(task, RKV_WRONG_SHARD, &why);
}
