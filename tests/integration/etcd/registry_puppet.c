/* registry_puppet URLS NAME CA CERT KEY USER PASSWORD_FILE: calls the registry as standard input
 * says. Each answer is a line with the status, and then the result or the error.
 *
 *     read TIMEOUT_MS [ADDRESS...]     gives the revision, the era and the presences
 *     swap TIMEOUT_MS                  of the latest view, with the next era
 *     announce TIMEOUT_MS ADDRESS TTL_S STATE
 *     renew TIMEOUT_MS
 *     withdraw TIMEOUT_MS
 *     order, or look, and a command    through the admin, which for `look` may change nothing */
#include <inttypes.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"
#include "server/cluster/admin/admin.h"

#define WORDS_MAX 256

static struct rkv_registry *registry;
static struct rkv_cluster_view view;
static struct rkv_error error;
static char result[65536];
static sem_t finished;

static unsigned number(const char *word)
{
    uint64_t value;
    RKV_ASSERT(word && rkv_parse_count(word, &value));
    return (unsigned)value;
}

static enum rkv_status read_some(const char *const *addresses, unsigned count, unsigned timeout_ms)
{
    uint64_t began_ns = rkv_now_ns();
    enum rkv_status status =
        rkv_registry_read(registry, count ? addresses : NULL, count, timeout_ms, &view, &error);
    RKV_ASSERT((view.asked_ns >= began_ns) == (status == RKV_OK));
    size_t used =
        rkv_format(result, sizeof result, "%" PRId64 " %" PRIu64, view.revision, view.config.era);
    for (unsigned i = 0; i < view.count; i++)
        used += rkv_format(result + used, sizeof result - used, " %s=%s", view.presences[i].address,
                           view.presences[i].state);
    return status;
}

static enum rkv_status call(char *line)
{
    static struct rkv_cluster_config after;
    const char *words[WORDS_MAX] = {0};
    unsigned count = 0;
    while (count < WORDS_MAX && (words[count] = strtok_r(line, " \n", &line)))
        count++;
    RKV_ASSERT(count >= 2 && words[0]);
    unsigned timeout_ms = number(words[1]);
    if (strcmp(words[0], "read") == 0)
        return read_some(words + 2, count - 2, timeout_ms);
    if (strcmp(words[0], "renew") == 0)
        return rkv_registry_renew(registry, timeout_ms, &error);
    if (strcmp(words[0], "withdraw") == 0)
        return rkv_registry_withdraw(registry, timeout_ms, &error);
    if (strcmp(words[0], "swap") == 0) {
        after = view.config;
        after.era++;
        return rkv_registry_swap(registry, &view, &after, timeout_ms, &error);
    }
    RKV_ASSERT(strcmp(words[0], "announce") == 0 && count == 5);
    struct rkv_presence presence = {.boot = 1, .whole = true};
    rkv_format(presence.address, sizeof presence.address, "%s", words[2]);
    rkv_format(presence.state, sizeof presence.state, "%s", words[4]);
    return rkv_registry_announce(registry, &presence, number(words[3]), timeout_ms, &error);
}

static void finish(struct rkv_admin_request *order)
{
    (void)order;
    RKV_ASSERT(sem_post(&finished) == 0);
}

static enum rkv_status give_order(struct rkv_admin *admin, const char *command, bool may_change)
{
    struct rkv_admin_request order = {.may_change = may_change, .done = finish};
    rkv_format(order.command, sizeof order.command, "%s", command);
    RKV_ASSERT(rkv_admin_start(admin, &order, &error) == RKV_OK);
    while (sem_wait(&finished) != 0)
        continue;
    error = order.error;
    rkv_format(result, sizeof result, "%s", order.answer ? order.answer : "");
    free(order.answer);
    return order.status;
}

static void answer(enum rkv_status status)
{
    RKV_ASSERT(printf("%d %s\n", status, status ? error.text : result) > 0 && !fflush(stdout));
    *result = '\0';
}

int main(int argc, char **argv)
{
    RKV_ASSERT(argc == 8 && sem_init(&finished, 0, 0) == 0);
    struct rkv_registry_options options = {argv[1], argv[2], argv[3], argv[4],
                                           argv[5], argv[6], argv[7]};
    struct rkv_admin *admin = NULL;
    enum rkv_status status = rkv_registry_open(&options, &registry, &error);
    if (status == RKV_OK)
        status = rkv_admin_open(&options, &admin, &error);
    answer(status);
    /* Even after a failure: the harness sends SIGCONT before it ends the input, and that would hang
     * a leak check that was under way. */
    for (char line[RKV_ADMIN_COMMAND_BYTES_MAX]; fgets(line, sizeof line, stdin);) {
        RKV_ASSERT(status == RKV_OK);
        bool orders = strncmp(line, "order ", 6) == 0, looks = strncmp(line, "look ", 5) == 0;
        answer(orders || looks ? give_order(admin, line + 5, orders) : call(line));
    }
    rkv_admin_close(admin);
    rkv_registry_close(registry);
    return 0;
}
