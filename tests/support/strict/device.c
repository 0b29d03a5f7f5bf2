/* Opening a device, and the limits that it reports. */
#include <errno.h>
#include <stdlib.h>

#include "common/base/util.h"
#include "tests/support/strict/post.h"
#include "tests/support/strict/profile.h"
#include "tests/support/strict/work.h"

#define RXE_VENDOR 0xffffff
#define SIW_VENDOR 0x626d74

static void lower(int *limit, uint32_t most)
{
    *limit = (int)rkv_min((uint64_t)*limit, most);
}

STRICT_EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    const struct strict_profile *profile = strict_profile();
    int code = strict_real()->query_device(context, device_attr);
    if (code)
        return code;
    lower(&device_attr->max_sge, profile->sges);
    lower(&device_attr->max_srq_sge, profile->sges);
    lower(&device_attr->max_sge_rd, profile->read_sges);
    lower(&device_attr->max_qp_rd_atom, profile->read_depth);
    lower(&device_attr->max_qp_init_rd_atom, profile->read_depth);
    device_attr->max_mr_size = rkv_min(device_attr->max_mr_size, profile->region_bytes);
    if (!profile->has_srq)
        device_attr->max_srq = device_attr->max_srq_wr = device_attr->max_srq_sge = 0;
    return 0;
}

/* The extended calls would go round the layer. Without them verbs.h falls back on the plain calls
 * where it can, and otherwise gives EOPNOTSUPP. */
static void hide_extensions(struct ibv_context *context)
{
    struct verbs_context *extended = verbs_get_ctx(context);
    if (!extended)
        return;
    extended->query_device_ex = NULL;
    extended->create_cq_ex = NULL;
    extended->create_qp_ex = NULL;
    extended->create_srq_ex = NULL;
}

STRICT_EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = strict_real()->open_device(device);
    if (!context)
        return NULL;
    struct ibv_device_attr limits;
    int code = ibv_query_device(context, &limits);
    if (code) {
        (void)strict_real()->close_device(context); /* the first error is the one to report */
        errno = code;
        return NULL;
    }
    struct strict_device *record = strict_allocate(sizeof *record);
    record->real = context->ops;
    record->limits = limits;
    record->soft = limits.vendor_id == RXE_VENDOR || limits.vendor_id == SIW_VENDOR;
    rkv_list_init(&record->pairs);
    rkv_list_init(&record->shared);
    rkv_list_init(&record->orphans);
    strict_post_install(&context->ops);
    hide_extensions(context);
    strict_lock();
    strict_table_add(&record->entry, context, STRICT_ITSELF);
    strict_unlock();
    return context;
}

STRICT_EXPORT int ibv_close_device(struct ibv_context *context)
{
    strict_lock();
    struct strict_device *record = strict_record_of(context);
    strict_work_forget(&record->orphans);
    strict_table_remove(&record->entry);
    strict_unlock();
    free(record);
    return strict_real()->close_device(context);
}
