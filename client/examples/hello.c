/* Puts a value, gets it back, and says how it came. */
#include <stdio.h>

#include <rdmakv.h>

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s URL\n", argv[0]);
        return 2;
    }
    struct rkv_client *client = NULL;
    struct rkv_bytes key = {"greeting", 8};
    struct rkv_bytes value;
    struct rkv_client_stats stats = RKV_CLIENT_STATS_INIT;

    enum rkv_status status = rkv_connect(argv[1], NULL, &client);
    if (status == RKV_OK)
        status = rkv_put(client, key, (struct rkv_bytes){"hello, world", 12});
    if (status == RKV_OK)
        status = rkv_get(client, key, &value);
    if (status == RKV_OK) {
        /* The bytes are the client's, and last until its next call. */
        printf("%.*s\n", (int)value.size, (const char *)value.data);
        status = rkv_get_client_stats(client, &stats);
    }
    if (status == RKV_OK)
        printf("over %s, %s\n", stats.transport, stats.one_sided ? "one-sided" : "by request");
    else
        fprintf(stderr, "%s: %s\n", rkv_status_text(status), rkv_last_error());
    rkv_close(client);
    return status != RKV_OK;
}
