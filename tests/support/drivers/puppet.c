#include "tests/support/drivers/puppet.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/support/drivers/pattern.h"

#define PAINT 0xa5

static struct rkv_client *connected;
static char *unread; /* the rest of the request */
static uint64_t warnings;
static struct rkv_buffer region;

/* The answer is gathered here, so that nothing on standard error can land in its middle. */
static FILE *answer;

static char *next_word(void)
{
    char *word = strtok_r(NULL, " \n", &unread);
    RKV_ASSERT(word);
    return word;
}

const char *puppet_word(void)
{
    return next_word();
}

uint64_t puppet_number(void)
{
    char *end;
    errno = 0;
    uint64_t number = strtoull(next_word(), &end, 10);
    RKV_ASSERT(errno == 0 && *end == '\0');
    return number;
}

/* Decodes in place. */
static struct rkv_bytes next_bytes(void)
{
    char *word = next_word();
    size_t size = strlen(word) / 2;
    for (size_t i = 0; i < size; i++) {
        char digits[] = {word[1 + 2 * i], word[2 + 2 * i], '\0'};
        word[i] = (char)strtoul(digits, NULL, 16);
    }
    return (struct rkv_bytes){word, size};
}

void puppet_field(const char *name, uint64_t value)
{
    fprintf(answer, "%s=%" PRIu64 " ", name, value);
}

static void bytes_field(const char *name, struct rkv_bytes bytes)
{
    fprintf(answer, "%s=x", name);
    for (size_t i = 0; i < bytes.size; i++)
        fprintf(answer, "%02x", ((const uint8_t *)bytes.data)[i]);
    fputc(' ', answer);
}

static void text_field(const char *name, const char *text)
{
    bytes_field(name, (struct rkv_bytes){text, text ? strlen(text) : 0});
}

void *puppet_allocate(size_t bytes)
{
    void *memory = calloc(1, bytes ? bytes : 1);
    RKV_ASSERT(memory);
    return memory;
}

bool puppet_interrupted(void)
{
    return poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, 0) != 0;
}

static void count_warning(void *context, const char *message)
{
    (void)context;
    warnings++;
    fprintf(stderr, "warning: %s\n", message);
}

/* URL TIMEOUT_MS FLAGS */
static enum rkv_status do_connect(struct rkv_client *client)
{
    RKV_ASSERT(!client);
    struct rkv_options options = RKV_OPTIONS_INIT;
    struct rkv_bytes url = next_bytes();
    char *text = strndup(url.data, url.size);
    RKV_ASSERT(text);
    options.timeout_ms = (uint32_t)puppet_number();
    options.flags = (uint32_t)puppet_number();
    options.warn = count_warning;
    enum rkv_status status = rkv_connect(text, &options, &connected);
    free(text);
    return status;
}

/* MS */
static enum rkv_status do_timeout(struct rkv_client *client)
{
    rkv_set_timeout(client, (uint32_t)puppet_number());
    return RKV_OK;
}

/* KIND FLAGS KEY VALUE VERSION TTL_MS DELTA OFFSET LENGTH */
static enum rkv_status do_op(struct rkv_client *client)
{
    struct rkv_op op = RKV_OP_INIT;
    op.kind = (enum rkv_op_kind)puppet_number();
    op.flags = (uint32_t)puppet_number();
    op.key = next_bytes();
    op.value = next_bytes();
    op.version = puppet_number();
    op.ttl_ms = puppet_number();
    op.delta = (int64_t)puppet_number();
    op.offset = puppet_number();
    op.length = puppet_number();
    enum rkv_status status = rkv_run(client, &op, 1);
    if (status != RKV_OK)
        return status;
    bytes_field("value", op.result.value);
    puppet_field("value_size", op.result.value_size);
    puppet_field("version", op.result.version);
    puppet_field("ttl_ms", op.result.ttl_ms);
    fprintf(answer, "counter=%" PRId64 " ", op.result.counter);
    return op.result.status;
}

static enum rkv_status do_stats(struct rkv_client *client)
{
    struct rkv_client_stats stats = RKV_CLIENT_STATS_INIT;
    enum rkv_status status = rkv_get_client_stats(client, &stats);
    text_field("transport", stats.transport);
    text_field("reason", stats.reason);
    puppet_field("reads", stats.reads);
    puppet_field("one_sided", stats.one_sided);
    puppet_field("warm", stats.warm);
    puppet_field("retries", stats.retries);
    puppet_field("requests", stats.requests);
    puppet_field("round_trips", stats.round_trips);
    puppet_field("rdma_reads", stats.rdma_reads);
    puppet_field("doorbells", stats.doorbells);
    puppet_field("direct_bytes", stats.direct_bytes);
    puppet_field("direct_sent_bytes", stats.direct_sent_bytes);
    puppet_field("rails", stats.rails);
    puppet_field("reconnects", stats.reconnects);
    puppet_field("warnings", warnings);
    return status;
}

/* BYTES */
static enum rkv_status do_register(struct rkv_client *client)
{
    RKV_ASSERT(!region.data);
    region.size = puppet_number();
    region.data = puppet_allocate(region.size);
    memset(region.data, PAINT, region.size);
    return rkv_register(client, region.data, region.size);
}

/* Gives the registered memory new pages, behind the adapter's back. */
static enum rkv_status do_drop_pages(struct rkv_client *client)
{
    (void)client;
    size_t page = (size_t)getpagesize(), skipped = -(uintptr_t)region.data % page;
    RKV_ASSERT(madvise((uint8_t *)region.data + skipped, (region.size - skipped) / page * page,
                       MADV_DONTNEED) == 0);
    return RKV_OK;
}

static uint64_t unpainted_bytes(void)
{
    uint64_t count = 0;
    for (size_t i = 0; i < region.size; i++)
        count += ((const uint8_t *)region.data)[i] != PAINT;
    return count;
}

/* KEY SEED: gets into the registered memory, tells what landed, and paints over it. */
static enum rkv_status do_get_into(struct rkv_client *client)
{
    struct rkv_op op = RKV_OP_INIT;
    op.kind = RKV_OP_GET;
    op.key = next_bytes();
    op.buffers = &region;
    op.buffer_count = 1;
    uint64_t seed = pattern_seed(op.key, puppet_number());
    RKV_ASSERT(region.data);
    enum rkv_status status = rkv_run(client, &op, 1);
    puppet_field("whole", pattern_matches(region.data, region.size, seed));
    puppet_field("unpainted", unpainted_bytes());
    memset(region.data, PAINT, region.size);
    return status == RKV_OK ? op.result.status : status;
}

/* KEY SEED: puts all of the registered memory, filled as get-into expects it. */
static enum rkv_status do_put_from(struct rkv_client *client)
{
    struct rkv_bytes key = next_bytes();
    RKV_ASSERT(region.data);
    pattern_fill(region.data, region.size, pattern_seed(key, puppet_number()));
    enum rkv_status status = rkv_put(client, key, (struct rkv_bytes){region.data, region.size});
    memset(region.data, PAINT, region.size);
    return status;
}

static enum rkv_status do_unpainted(struct rkv_client *client)
{
    (void)client;
    puppet_field("unpainted", unpainted_bytes());
    return RKV_OK;
}

static const struct {
    const char *name;
    enum rkv_status (*run)(struct rkv_client *client);
} commands[] = {
    {"connect", do_connect},   {"timeout", do_timeout},   {"op", do_op},
    {"ping", rkv_ping},        {"flush", rkv_delete_all}, {"stats", do_stats},
    {"register", do_register}, {"get-into", do_get_into}, {"unpainted", do_unpainted},
    {"fill", puppet_fill},     {"check", puppet_check},   {"erase", puppet_erase},
    {"flood", puppet_flood},   {"churn", puppet_churn},   {"dawdle", puppet_dawdle},
    {"count", puppet_count},   {"put-from", do_put_from}, {"drop-pages", do_drop_pages},
};

static void obey(char *request)
{
    const char *name = strtok_r(request, " \n", &unread);
    if (!name)
        return; /* an empty line only ends a command that runs until interrupted */
    size_t index = 0;
    while (index < RKV_COUNT(commands) && strcmp(commands[index].name, name) != 0)
        index++;
    RKV_ASSERT(index < RKV_COUNT(commands));

    char *fields = NULL;
    size_t size = 0;
    answer = open_memstream(&fields, &size);
    RKV_ASSERT(answer);
    enum rkv_status status = commands[index].run(connected);
    RKV_ASSERT(fclose(answer) == 0);
    printf("= %s| %d ", fields, (int)status);
    for (const char *text = status > RKV_UNCHANGED ? rkv_last_error() : ""; *text; text++)
        putchar(*text == '\n' ? ' ' : *text);
    putchar('\n');
    RKV_ASSERT(fflush(stdout) == 0);
    free(fields);
}

int main(void)
{
    char *request = NULL;
    size_t capacity = 0;
    while (getline(&request, &capacity, stdin) > 0)
        obey(request);
    rkv_close(connected);
    free(region.data);
    free(request);
    return 0;
}
