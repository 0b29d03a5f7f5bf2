/* Each thread's last error, and the refusal of a client that cannot be used. */
#include "client/api/client.h"

unsigned rkv_forks;
static _Thread_local struct rkv_error thread_error;

struct rkv_error *rkv_thread_error(void)
{
    return &thread_error;
}

const char *rkv_last_error(void)
{
    return thread_error.text;
}

enum rkv_status rkv_refuse_client(const struct rkv_client *client)
{
    if (!client)
        return rkv_fail(&thread_error, RKV_INVALID, "the client is NULL");
    return rkv_fail(&thread_error, RKV_FORKED,
                    "this client belongs to the parent process; connect anew after fork()");
}
