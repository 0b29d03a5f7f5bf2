/* call_relay URL...: makes the calls that it reads, with a thread and a connection for each URL,
 * and prints each outcome at once. So a host knows all that a guest was asked before it died.
 *
 * A line of input is: ID OP KEY CONDITION VALUE VERSION TTL_MS. */
#include <stdlib.h>

#include "tests/stress/drivers/call.h"

#define THREADS_MAX 64
#define WORDS 7

static void *relay(void *client)
{
    char line[256];
    while (fgets(line, sizeof line, stdin)) {
        char *words[WORDS], *rest;
        for (size_t i = 0; i < WORDS; i++) {
            words[i] = strtok_r(i ? NULL : line, " \n", &rest);
            RKV_ASSERT(words[i]);
        }
        struct call call = {
            .op = words[1],
            .condition = words[3],
            .value = strtoll(words[4], NULL, 10),
            .version = strtoull(words[5], NULL, 10),
            .ttl_ms = strtoull(words[6], NULL, 10),
        };
        snprintf(call.key, sizeof call.key, "%s", words[2]);
        call_make(client, &call);

        flockfile(stdout);
        printf("{\"id\":%s,", words[0]);
        call_print_outcome(stdout, &call);
        RKV_ASSERT(puts("}") >= 0 && fflush(stdout) == 0);
        funlockfile(stdout);
    }
    rkv_close(client);
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t threads[THREADS_MAX];
    int count = argc - 1;
    RKV_ASSERT(count > 0 && count <= THREADS_MAX);
    for (int i = 0; i < count; i++)
        RKV_ASSERT(pthread_create(&threads[i], NULL, relay, call_connect(argv[i + 1], 60000)) == 0);
    RKV_ASSERT(puts("ready") >= 0 && fflush(stdout) == 0);
    for (int i = 0; i < count; i++)
        RKV_ASSERT(pthread_join(threads[i], NULL) == 0);
    return 0;
}
