/* An LLM cache in small: stores blocks unless they are there, counts the leading ones that exist,
 * and reads those straight into a registered pool. */
#include <stdio.h>
#include <string.h>

#include <rdmakv.h>

#define BLOCKS 4
#define STORED 3
#define BLOCK_BYTES (512 * 1024)

static char pool[BLOCKS][BLOCK_BYTES];
static const struct rkv_bytes keys[BLOCKS] = {
    {"model@0", 7}, {"model@1", 7}, {"model@2", 7}, {"model@3", 7}};

static enum rkv_status store(struct rkv_client *client)
{
    struct rkv_op ops[STORED];
    for (int i = 0; i < STORED; i++) {
        memset(pool[i], 'a' + i, BLOCK_BYTES);
        ops[i] = (struct rkv_op)RKV_OP_INIT;
        ops[i].kind = RKV_OP_PUT;
        ops[i].flags = RKV_IF_ABSENT;
        ops[i].key = keys[i];
        ops[i].value = (struct rkv_bytes){pool[i], BLOCK_BYTES};
    }
    return rkv_run(client, ops, STORED);
}

static enum rkv_status load(struct rkv_client *client, size_t count)
{
    struct rkv_op ops[BLOCKS];
    struct rkv_buffer buffers[BLOCKS];
    memset(pool, 0, sizeof pool);
    for (size_t i = 0; i < count; i++) {
        buffers[i] = (struct rkv_buffer){pool[i], BLOCK_BYTES};
        ops[i] = (struct rkv_op)RKV_OP_INIT;
        ops[i].kind = RKV_OP_GET;
        ops[i].key = keys[i];
        ops[i].buffers = &buffers[i];
        ops[i].buffer_count = 1;
    }
    enum rkv_status status = rkv_run(client, ops, count);
    /* A block may have been evicted since it was counted, so each has its own status. */
    for (size_t i = 0; status == RKV_OK && i < count && ops[i].result.status == RKV_OK; i++)
        printf("block %zu: %zu bytes of '%c'\n", i, ops[i].result.value.size,
               pool[i][BLOCK_BYTES - 1]);
    return status;
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s URL\n", argv[0]);
        return 2;
    }
    struct rkv_client *client = NULL;
    size_t leading = 0;
    enum rkv_status status = rkv_connect(argv[1], NULL, &client);
    if (status == RKV_OK)
        status = rkv_register(client, pool, sizeof pool);
    if (status == RKV_OK)
        status = store(client);
    if (status == RKV_OK)
        status = rkv_count_leading(client, keys, BLOCKS, &leading);
    if (status == RKV_OK)
        status = load(client, leading);
    if (status != RKV_OK)
        fprintf(stderr, "%s: %s\n", rkv_status_text(status), rkv_last_error());
    rkv_close(client);
    return status != RKV_OK;
}
