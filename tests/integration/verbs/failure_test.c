#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/resource.h>

#include <cmocka.h>

#include "common/verbs/domain.h"

/* Soft-RoCE's queues are not locked memory, so only an adapter would fail this way by itself. */
static void a_queue_refused_under_a_memlock_limit_of_zero_names_the_limit(void **state)
{
    (void)state;
    struct rkv_error error;
    assert_int_equal(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}), 0);
    assert_int_equal(rkv_verbs_fail(&error, EPERM, "make a queue", "mlx5_0"), RKV_NO_RESOURCES);
    assert_non_null(strstr(error.text, "ulimit -l"));
    assert_int_equal(rkv_verbs_fail(&error, EACCES, "open a context", "mlx5_0"), RKV_DENIED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_queue_refused_under_a_memlock_limit_of_zero_names_the_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
