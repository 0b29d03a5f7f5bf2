// The same in C++, with the header's initialisers.
#include <cstdio>
#include <rdmakv.h>

int main(int argc, char **argv)
{
    rkv_options options = RKV_OPTIONS_INIT;
    rkv_op put = RKV_OP_INIT;
    put.kind = RKV_OP_PUT;
    put.key = {"c++", 3};
    put.value = {"hello from C++", 14};
    rkv_client *client = nullptr;
    rkv_bytes value{};
    bool failed = argc != 2 || rkv_connect(argv[1], &options, &client) != RKV_OK ||
                  rkv_run(client, &put, 1) != RKV_OK || rkv_get(client, put.key, &value) != RKV_OK;
    if (failed)
        std::fprintf(stderr, "%s\n", rkv_last_error());
    else
        std::printf("%.*s\n", static_cast<int>(value.size), static_cast<const char *>(value.data));
    rkv_close(client);
    return failed;
}
