#include "server/cluster/member/cooler.h"

#include "server/runtime/report.h"

static void *cool(void *argument)
{
    struct rkv_cooler *cooler = argument;
    rkv_engine_cool(cooler->engine);
    cooler->busy = false;
    return NULL;
}

void rkv_cooler_start(struct rkv_cooler *cooler, struct rkv_engine *engine)
{
    struct rkv_error error;
    rkv_thread_join(&cooler->thread);
    cooler->engine = engine;
    cooler->busy = true;
    if (rkv_thread_start(&cooler->thread, "rkv-cooler", cool, cooler, &error) != RKV_OK) {
        rkv_report(RKV_WARNING, "emptying the cache before anything else: %s", error.text);
        cool(cooler);
    }
}

void rkv_cooler_await(struct rkv_cooler *cooler)
{
    rkv_thread_join(&cooler->thread);
}
