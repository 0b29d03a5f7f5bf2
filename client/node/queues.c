#include "client/node/queues.h"

#include "client/node/driver.h"
#include "client/node/requests.h"
#include "client/node/staging.h"

/* Replies come in any order. Only other writes that were sent can belong before this one. */
void rkv_node_queue_write_again(struct rkv_node *node, struct rkv_client_task *task)
{
    rkv_staging_reset(node);
    task->way = RKV_PUT_UNDECIDED;
    rkv_list_remove(&task->order);
    struct rkv_list *later = node->writes.next;
    while (later != &node->writes &&
           RKV_CONTAINER(later, struct rkv_client_task, order)->serial < task->serial)
        later = later->next;
    rkv_list_append(later, &task->order);
}

void rkv_node_fail_queued(struct rkv_node *node, struct rkv_list *reads, enum rkv_status status,
                          const struct rkv_error *why)
{
    size_t before = node->task_count;
    RKV_LIST_EACH (link, reads)
        rkv_task_end(RKV_CONTAINER(link, struct rkv_client_task, link), status, why);
    RKV_LIST_EACH (link, &node->writes) {
        struct rkv_client_task *task = RKV_CONTAINER(link, struct rkv_client_task, order);
        if (task == node->requests.upload)
            continue;
        rkv_node_withdraw(node, task);
        rkv_task_end(task, status, why);
    }
    node->moved |= node->task_count < before;
}

void rkv_node_withdraw(struct rkv_node *node, struct rkv_client_task *task)
{
    if (task->flight)
        rkv_driver_forget(node, task);
    if (task->way == RKV_PUT_STAGED)
        rkv_staging_reset(node);
    task->way = RKV_PUT_UNDECIDED;
    RKV_ASSERT(!rkv_requests_forget(&node->requests, task));
    rkv_list_remove(&task->link);
    rkv_list_remove(&task->order);
    if (task->key_writes)
        --*task->key_writes;
    task->key_writes = NULL;
    task->probing = false;
    task->node = NULL;
    node->task_count--;
}
