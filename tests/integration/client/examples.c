/* The programs in client/examples/ do what they say. */
#include <spawn.h>
#include <sys/wait.h>

#include "tests/integration/client/fixture.h"

static int serve(void **state)
{
    (void)state;
    rkv_fixture_serve("--memory 16M");
    return 0;
}

static void expect_output(const char *name, const char *expected)
{
    char program[4096];
    char output[1024] = "";
    snprintf(program, sizeof program, "%s/%s", RKV_EXAMPLES, name);
    FILE *file = tmpfile();
    assert_non_null(file);
    posix_spawn_file_actions_t actions;
    assert_int_equal(posix_spawn_file_actions_init(&actions), 0);
    assert_int_equal(posix_spawn_file_actions_adddup2(&actions, fileno(file), STDOUT_FILENO), 0);
    pid_t pid;
    int status;
    char *argv[] = {program, rkv_server.url, NULL};
    assert_int_equal(posix_spawn(&pid, program, &actions, NULL, argv, environ), 0);
    assert_int_equal(waitpid(pid, &status, 0), pid);
    assert_true(pread(fileno(file), output, sizeof output - 1, 0) >= 0);
    posix_spawn_file_actions_destroy(&actions);
    fclose(file);
    assert_int_equal(status, 0);
    assert_string_equal(output, expected);
}

TEST(hello_says_how_its_value_came)
{
    char expected[64];
    snprintf(expected, sizeof expected, "hello, world\nover %s, %s\n", rkv_transport_name,
             on("tcp") ? "by request" : "one-sided");
    expect_output("hello", expected);
}

TEST(counter_counts_and_keeps_the_record)
{
    expect_output("counter", "visit 1 of this hour\n");
    expect_output("counter", "visit 2 of this hour\n");
    int64_t two = 2;
    EXPECT_VALUE(text("record"), ((struct rkv_bytes){&two, sizeof two}));
}

TEST(blocks_reads_the_leading_three)
{
    expect_output("blocks", "block 0: 524288 bytes of 'a'\n"
                            "block 1: 524288 bytes of 'b'\n"
                            "block 2: 524288 bytes of 'c'\n");
}

TEST(event_loop_stores_every_job)
{
    expect_output("event_loop", "100 jobs stored\n");
    assert_int_equal(rkv_fixture_server_count("keys"), 100);
}

int main(int argc, char **argv)
{
    rkv_fixture_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(hello_says_how_its_value_came, serve),
        cmocka_unit_test_setup(counter_counts_and_keeps_the_record, serve),
        cmocka_unit_test_setup(blocks_reads_the_leading_three, serve),
        cmocka_unit_test_setup(event_loop_stores_every_job, serve),
    };
    return cmocka_run_group_tests(tests, NULL, rkv_fixture_end);
}
