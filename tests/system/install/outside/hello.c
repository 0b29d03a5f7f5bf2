/* A user's program: it stores a value at the given address, and prints it back. */
#include <rdmakv.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    const struct rkv_options options = RKV_OPTIONS_INIT;
    struct rkv_bytes key = {"c", 1}, value = {"hello from C", 12};
    struct rkv_client *client = NULL;
    int failed = argc != 2 || rkv_connect(argv[1], &options, &client) != RKV_OK ||
                 rkv_put(client, key, value) != RKV_OK || rkv_get(client, key, &value) != RKV_OK;
    if (failed)
        (void)fprintf(stderr, "%s\n", rkv_last_error());
    else
        printf("%.*s\n", (int)value.size, (const char *)value.data);
    rkv_close(client);
    return failed;
}
