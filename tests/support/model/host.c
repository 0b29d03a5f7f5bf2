/* The network namespace that the model runs in, and the server there. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/text.h"
#include "server/config/load.h"
#include "server/config/resolve.h"
#include "server/runtime/report.h"
#include "server/server.h"
#include "tests/support/model/parts.h"

#define WORDS_MAX 64

const char *const MODEL_ADDRESSES[MODEL_RAILS] = {"192.0.2.1", "198.51.100.1"};
struct model_link model_link;

static struct rkv_server *server;
static char folder[64];

void model_enter(char **argv, struct model_link link)
{
    model_link = link;
    if (getenv("RKV_IN_MODEL"))
        return;
    char script[256];
    rkv_format(script, sizeof script,
               "PATH=$PATH:/sbin; ip link set lo up && ip address add %s dev lo && "
               "ip address add %s dev lo && RKV_IN_MODEL=1 exec \"$0\" \"$@\"",
               MODEL_ADDRESSES[0], MODEL_ADDRESSES[1]);
    const char *words[WORDS_MAX] = {"unshare", geteuid() ? "-rn" : "-n", "sh", "-c", script};
    for (size_t i = 0; argv[i] && 5 + i < WORDS_MAX - 1; i++)
        words[5 + i] = argv[i];
    execvp(words[0], (char **)words);
    perror("cannot run unshare");
    exit(1);
}

static void check(enum rkv_status status, const struct rkv_error *error)
{
    if (status == RKV_OK)
        return;
    (void)fprintf(stderr, "the model's server: %s\n", error->text);
    exit(1);
}

void model_serve(unsigned rails, const char *flags)
{
    static struct rkv_config config;
    static char line[512];
    rkv_format(folder, sizeof folder, "/tmp/rkv-model-XXXXXX");
    RKV_ASSERT(mkdtemp(folder));
    rkv_format(
        line, sizeof line,
        "kvserver --durability none --insecure --numa off --socket %s/socket --bind %s%s%s %s",
        folder, MODEL_ADDRESSES[0], rails > 1 ? "," : "", rails > 1 ? MODEL_ADDRESSES[1] : "",
        flags);
    char *words[WORDS_MAX] = {0}, *rest;
    int count = 0;
    for (char *word = strtok_r(line, " ", &rest); word && count < WORDS_MAX - 1;
         word = strtok_r(NULL, " ", &rest))
        words[count++] = word;
    struct rkv_error error;
    enum rkv_action action;
    optind = 0;
    config = (struct rkv_config){0};
    rkv_report_from(RKV_ERROR);
    check(rkv_config_load(count, words, &config, &action, &error), &error);
    check(rkv_config_resolve(&config, &error), &error);
    check(rkv_server_start(&config, NULL, false, &server, &error), &error);
}

void model_stop_serving(void)
{
    struct rkv_error error;
    check(rkv_server_stop(server, &error), &error);
    char lock[96];
    rkv_format(lock, sizeof lock, "%s/socket.lock", folder);
    (void)unlink(lock);
    (void)rmdir(folder);
}
