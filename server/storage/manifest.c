#include "server/storage/manifest.h"

#include <errno.h>

#define COPIES 2

static bool is_sound(const struct rkv_manifest *copy)
{
    return copy->sum == rkv_sum_of_rest(copy, sizeof *copy, 0) && copy->trees >= 1 &&
           copy->trees <= RKV_TREES_MAX && copy->drives >= 1 && copy->drives <= RKV_DRIVES_MAX;
}

enum rkv_status rkv_manifest_read(const struct rkv_folder *root, struct rkv_manifest *manifest,
                                  struct rkv_error *error)
{
    int fd;
    int code = rkv_file_open(root, RKV_MANIFEST_FILE, O_RDONLY | O_NONBLOCK, &fd);
    if (code && code != ENOENT)
        return rkv_file_fail(error, code, "open", root, RKV_MANIFEST_FILE);
    *manifest = (struct rkv_manifest){0};
    for (uint64_t i = 0; i < COPIES && !code; i++) {
        struct rkv_manifest copy;
        if (rkv_file_read(fd, &copy, sizeof copy, i * RKV_LOG_BLOCK_BYTES) == 0 &&
            is_sound(&copy) && copy.sequence > manifest->sequence)
            *manifest = copy;
    }
    rkv_file_close(&fd);
    if (manifest->sequence)
        return RKV_OK;
    return rkv_file_damaged(error, root, RKV_MANIFEST_FILE, 0,
                            "it is missing, or both its copies fail their checksums" RKV_SALVAGE);
}

enum rkv_status rkv_manifest_write(const struct rkv_folder *root, int fd,
                                   struct rkv_manifest *manifest, struct rkv_error *error)
{
    /* A crash may have torn either, so the first to be overwritten must not be the only sound one.
     */
    struct rkv_manifest second;
    bool second_is_current = rkv_file_read(fd, &second, sizeof second, RKV_LOG_BLOCK_BYTES) == 0 &&
                             is_sound(&second) && second.sequence >= manifest->sequence;
    manifest->sequence++;
    manifest->sum = rkv_sum_of_rest(manifest, sizeof *manifest, 0);
    int code = 0;
    for (uint64_t i = 0; i < COPIES && !code; i++) {
        code = rkv_file_write(fd, manifest, sizeof *manifest,
                              (i + !second_is_current) % COPIES * RKV_LOG_BLOCK_BYTES);
        if (!code)
            code = rkv_file_sync(fd);
    }
    return code ? rkv_file_fail(error, code, "write", root, RKV_MANIFEST_FILE) : RKV_OK;
}
