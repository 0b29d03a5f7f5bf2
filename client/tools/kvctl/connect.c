/* The connection, which is made when a command first needs it. */
#include "client/tools/shared/connect.h"
#include "client/tools/kvctl/command.h"

enum rkv_status rkv_ctl_connect(struct rkv_ctl *ctl)
{
    if (ctl->client)
        return RKV_OK;
    return rkv_connect_patiently(ctl->url, &ctl->connection, &ctl->client, &ctl->error);
}
