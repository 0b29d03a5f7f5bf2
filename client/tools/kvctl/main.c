/* kvctl: the shell's client. docs/reference/tools.md is its manual. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "client/tools/kvctl/command.h"
#include "client/tools/shared/environment.h"
#include "common/base/streams.h"

static void print_help(void)
{
    (void)puts("Usage: kvctl [OPTION...] COMMAND [ARGUMENT...]\n"
               "       kvctl [OPTION...]     (reads commands from standard input, one a line)\n"
               "\nOptions, before the command:");
    rkv_options_print(rkv_ctl_program_options, stdout);
    (void)puts("\nCommands (`kvctl help COMMAND` gives the options of each):");
    rkv_ctl_print_commands(stdout);
    (void)puts(
        "\nA URL is rdma://HOST:PORT, tcp://HOST:PORT, local:///SOCKET/PATH, or rkv://HOST:PORT\n"
        "for the best of them; or tls://HOST:PORT. For a cluster, list servers with commas,\n"
        "or add /alone to ask only one. End it in ?namespace=NAME for that namespace's keys.\n"
        "With ?reads=replica or ?reads=any, replicas may answer its reads.\n"
        "A TIME needs its unit: 250ms, 30s, 5m, 2h or 7d.\n"
        "Put -- before a key or value that begins with a dash or #, and is no number.\n"
        "\nOn standard input, write \"a b\\x00\" for a word with spaces or escapes. Each answer "
        "is\n"
        "any \"item\" lines, then one that begins with ok, miss, unmet, unchanged or error.\n"
        "\nExit status: 0 done, 1 a miss or an unmet condition, 2 an error.");
}

static int run(struct rkv_ctl *ctl, struct rkv_word *words, size_t count)
{
    struct rkv_option_value values[RKV_CTL_PROGRAM_OPTIONS] = {0};
    if (rkv_options_parse(rkv_ctl_program_options, words, &count, values, &ctl->error) != RKV_OK) {
        struct rkv_error cause = ctl->error;
        return rkv_ctl_finish(
            ctl, rkv_fail(&ctl->error, RKV_INVALID, "%s; see `kvctl --help`", cause.text));
    }
    if (values[RKV_CTL_PROGRAM_HELP].given || values[RKV_CTL_PROGRAM_VERSION].given) {
        if (values[RKV_CTL_PROGRAM_HELP].given)
            print_help();
        else
            (void)printf("kvctl %s\n", rkv_version());
        return rkv_ctl_finish(ctl, RKV_OK);
    }
    if (rkv_environment_check(values[RKV_CTL_PROGRAM_SERVER].given,
                              values[RKV_CTL_PROGRAM_SECRET_FILE].given, &ctl->error) != RKV_OK)
        return rkv_ctl_finish(ctl, RKV_INVALID);
    ctl->url = rkv_option_url(&values[RKV_CTL_PROGRAM_SERVER]);
    ctl->url_given = values[RKV_CTL_PROGRAM_SERVER].given || strcmp(ctl->url, RKV_DEFAULT_URL) != 0;
    ctl->connection.secret_file = values[RKV_CTL_PROGRAM_SECRET_FILE].word.text;
    rkv_tls_options_take(&values[RKV_CTL_PROGRAM_TLS], &ctl->connection);
    ctl->connection.timeout_ms = (uint32_t)values[RKV_CTL_PROGRAM_TIMEOUT].number;
    if (!count)
        return rkv_ctl_serve_lines(ctl);

    for (size_t i = 0; values[RKV_CTL_PROGRAM_ESCAPES].given && i < count; i++) {
        words[i].quoted = words[i].text[0] == '\\';
        if (rkv_word_unescape(&words[i], &ctl->error) != RKV_OK)
            return rkv_ctl_finish(ctl, RKV_INVALID);
    }
    return rkv_ctl_execute(ctl, words, count);
}

int main(int argc, char **argv)
{
    struct rkv_ctl ctl = {.connection = RKV_OPTIONS_INIT};
    if (rkv_streams_reserve(&ctl.error) != RKV_OK)
        return rkv_ctl_finish(&ctl, RKV_IO);
    /* A limit on file size is then a failed write like any other, and gets its message. */
    RKV_ASSERT(signal(SIGXFSZ, SIG_IGN) != SIG_ERR);
    size_t count = argc > 1 ? (size_t)argc - 1 : 0;
    struct rkv_word *words = rkv_words_from_arguments(argv + 1, count);
    if (!words)
        return rkv_ctl_finish(&ctl, rkv_fail(&ctl.error, RKV_NO_RESOURCES, "out of memory"));
    int exit_status = run(&ctl, words, count);
    rkv_close(ctl.client);
    free(words);
    /* Some file systems tell of a full disk only now. */
    if (!ctl.output_errno && rkv_stdout_close(&ctl.error) != RKV_OK) {
        (void)fprintf(stderr, "kvctl: %s\n", ctl.error.text);
        return 2;
    }
    return exit_status;
}
