/* Keeps many puts in flight, and waits for them in a poll() loop of its own. */
#include <errno.h>
#include <poll.h>
#include <stdio.h>

#include <rdmakv.h>

#define JOBS 100

/* All that an operation points to must stay in place until it is reaped. */
static struct put_job {
    struct rkv_op op;
    char key[16];
} jobs[JOBS];

static enum rkv_status submit(struct rkv_client *client, int number)
{
    struct put_job *job = &jobs[number];
    int key_bytes = snprintf(job->key, sizeof job->key, "job:%d", number);
    job->op = (struct rkv_op)RKV_OP_INIT;
    job->op.kind = RKV_OP_PUT;
    job->op.key = (struct rkv_bytes){job->key, (size_t)key_bytes};
    job->op.value = (struct rkv_bytes){"queued", 6};
    return rkv_submit(client, &job->op, 1, job);
}

static enum rkv_status finish(struct rkv_client *client)
{
    struct pollfd watched = {.fd = rkv_descriptor(client), .events = POLLIN};
    if (watched.fd < 0)
        return RKV_NO_RESOURCES;
    int stored = 0;
    while (stored < JOBS) {
        /* No timeout is needed: the descriptor also wakes for deadlines. */
        if (poll(&watched, 1, -1) < 0 && errno != EINTR)
            return RKV_NO_RESOURCES;
        struct rkv_completion ended[16];
        size_t count;
        enum rkv_status status = rkv_reap(client, 0, ended, 16, &count);
        for (size_t i = 0; status == RKV_OK && i < count; i++, stored++)
            status = ended[i].status;
        if (status != RKV_OK)
            return status;
    }
    printf("%d jobs stored\n", stored);
    return RKV_OK;
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s URL\n", argv[0]);
        return 2;
    }
    struct rkv_client *client = NULL;
    enum rkv_status status = rkv_connect(argv[1], NULL, &client);
    for (int i = 0; status == RKV_OK && i < JOBS; i++)
        status = submit(client, i);
    if (status == RKV_OK)
        status = finish(client);
    if (status != RKV_OK)
        fprintf(stderr, "%s: %s\n", rkv_status_text(status), rkv_last_error());
    rkv_close(client);
    return status != RKV_OK;
}
