/* Counts visits in a key that expires, and keeps the highest count by compare-and-swap. */
#include <inttypes.h>
#include <stdio.h>

#include <rdmakv.h>

static enum rkv_status raise_record(struct rkv_client *client, int64_t count)
{
    for (;;) {
        int64_t record = 0;
        struct rkv_op get = RKV_OP_INIT;
        get.kind = RKV_OP_GET;
        get.key = (struct rkv_bytes){"record", 6};
        get.buffers = &(struct rkv_buffer){&record, sizeof record};
        get.buffer_count = 1;
        enum rkv_status status = rkv_run(client, &get, 1);
        if (status != RKV_OK || record >= count)
            return status;

        struct rkv_op put = RKV_OP_INIT;
        put.kind = RKV_OP_PUT;
        put.key = get.key;
        put.value = (struct rkv_bytes){&count, sizeof count};
        put.flags = get.result.status == RKV_OK ? RKV_IF_VERSION : RKV_IF_ABSENT;
        put.version = get.result.version;
        status = rkv_run(client, &put, 1);
        /* An unmet condition means that another client wrote in between: look again. */
        if (status != RKV_OK || put.result.status == RKV_OK)
            return status;
    }
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s URL\n", argv[0]);
        return 2;
    }
    struct rkv_client *client = NULL;
    struct rkv_op visit = RKV_OP_INIT;
    visit.kind = RKV_OP_INCREMENT;
    visit.key = (struct rkv_bytes){"visits", 6};
    visit.delta = 1;
    visit.ttl_ms = 3600000; /* from the visit that creates the key */

    enum rkv_status status = rkv_connect(argv[1], NULL, &client);
    if (status == RKV_OK)
        status = rkv_run(client, &visit, 1);
    if (status == RKV_OK)
        status = raise_record(client, visit.result.counter);
    if (status == RKV_OK)
        printf("visit %" PRId64 " of this hour\n", visit.result.counter);
    else
        fprintf(stderr, "%s: %s\n", rkv_status_text(status), rkv_last_error());
    rkv_close(client);
    return status != RKV_OK;
}
