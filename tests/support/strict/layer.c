#include "tests/support/strict/layer.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct strict_verbs real;

/* ASan refuses to start behind a preloaded library, lest that replace malloc. This one does not.
 * ASan calls this function, if there is one, before it reads $ASAN_OPTIONS. */
STRICT_EXPORT const char *__asan_default_options(void);
STRICT_EXPORT const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}

void strict_fault(const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    (void)dprintf(STDERR_FILENO, "strict verbs: %s[%d]: %s\n", program_invocation_short_name,
                  getpid(), text);
    abort();
}

void strict_must(int code, const char *action)
{
    if (code)
        strict_fault("the layer cannot %s: %s", action, strerror(code));
}

void *strict_allocate(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        strict_fault("the layer is out of memory");
    return memory;
}

void strict_lock(void)
{
    strict_must(pthread_mutex_lock(&lock), "take its lock");
}

void strict_unlock(void)
{
    strict_must(pthread_mutex_unlock(&lock), "release its lock");
}

static void *find(void *library, const char *name, const char *version)
{
    void *function = dlvsym(library, name, version);
    if (!function)
        strict_fault("libibverbs has no %s of version %s", name, version);
    return function;
}

static void start(void)
{
    /* RTLD_NEXT would miss a libibverbs that came in with a Python module. */
    void *library = dlopen("libibverbs.so.1", RTLD_LAZY);
    if (!library)
        strict_fault("the layer cannot load libibverbs: %s", dlerror());
    real.open_device = find(library, "ibv_open_device", "IBVERBS_1.1");
    real.close_device = find(library, "ibv_close_device", "IBVERBS_1.1");
    real.query_device = find(library, "ibv_query_device", "IBVERBS_1.1");
    real.query_gid = find(library, "ibv_query_gid", "IBVERBS_1.1");
    real.reg_mr_iova2 = find(library, "ibv_reg_mr_iova2", "IBVERBS_1.8");
    real.dereg_mr = find(library, "ibv_dereg_mr", "IBVERBS_1.1");
    real.create_cq = find(library, "ibv_create_cq", "IBVERBS_1.1");
    real.destroy_cq = find(library, "ibv_destroy_cq", "IBVERBS_1.1");
    real.create_srq = find(library, "ibv_create_srq", "IBVERBS_1.1");
    real.destroy_srq = find(library, "ibv_destroy_srq", "IBVERBS_1.1");
    real.create_qp = find(library, "ibv_create_qp", "IBVERBS_1.1");
    real.modify_qp = find(library, "ibv_modify_qp", "IBVERBS_1.1");
    real.query_qp = find(library, "ibv_query_qp", "IBVERBS_1.1");
    real.destroy_qp = find(library, "ibv_destroy_qp", "IBVERBS_1.1");
    /* A child gets whole records and a free lock, whatever the other threads were doing. */
    strict_must(pthread_atfork(strict_lock, strict_unlock, strict_unlock), "prepare for forks");
}

const struct strict_verbs *strict_real(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    strict_must(pthread_once(&once, start), "start");
    return &real;
}
