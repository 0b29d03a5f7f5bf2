#include "client/node/task.h"

#include "client/node/state.h"

void rkv_group_fail(struct rkv_task_group *group, struct rkv_op *op, enum rkv_status status,
                    const struct rkv_error *why)
{
    if (status != RKV_BUFFER_TOO_SMALL)
        op->result = (struct rkv_result){0};
    op->result.value = (struct rkv_bytes){0};
    op->result.status = status;
    if (!group->failed || op < group->failed) {
        group->failed = op;
        group->error = *why;
    }
}

void rkv_task_end(struct rkv_client_task *task, enum rkv_status status, const struct rkv_error *why)
{
    RKV_ASSERT(!task->ended && !task->flight && !task->slot);
    struct rkv_task_group *group = task->group;
    task->ended = true;
    if (task->node)
        task->node->task_count--;
    rkv_list_remove(&task->link);
    rkv_list_remove(&task->order);
    if (task->key_writes)
        --*task->key_writes;
    if (rkv_status_is_failure(status))
        rkv_group_fail(group, task->op, status, why);
    else
        task->op->result.status = status;
    if (--group->pending == 0 && group->ended) {
        rkv_list_remove(&group->link);
        rkv_list_append(group->ended, &group->link);
    }
}

void rkv_task_end_read(struct rkv_client_task *task, enum rkv_status status,
                       const struct rkv_error *why)
{
    struct rkv_result *result = &task->op->result;
    if (!task->probing) {
        rkv_task_end(task, status, why);
    } else if (status == RKV_OK) {
        *result = (struct rkv_result){.version = result->version};
        rkv_task_end(task, RKV_CONDITION_FAILED, NULL);
    } else {
        /* The put itself is conditional, so it is right whatever kept the probe from an answer. */
        *result = (struct rkv_result){0};
        task->probing = false;
    }
}
