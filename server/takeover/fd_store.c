#include "server/takeover/fd_store.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/runtime/notify.h"
#include "server/runtime/report.h"
#include "server/takeover/terms.h"

/* The store keeps no order, so each is named for its place in the image. */
#define NAME "rdmakv-"
#define FIRST_PASSED_FD 3
#define DESCRIPTORS_MAX 1024
#define TERMS "terms"

static size_t stored_count; /* one more than the highest place that the store has */

static uint64_t number_in(const char *variable)
{
    const char *text = getenv(variable);
    return text ? strtoull(text, NULL, 10) : 0;
}

static void report_loss(const char *why)
{
    rkv_report(RKV_WARNING, "the cache is not kept across this restart: %s", why);
}

struct rkv_image *rkv_fd_store_begin(const struct rkv_config *config)
{
    if (!number_in("FDSTORE") || !getenv("NOTIFY_SOCKET"))
        return NULL;
    struct rkv_error error;
    struct rkv_image *image;
    if (rkv_image_create(&image, &error) != RKV_OK) {
        report_loss(error.text);
        return NULL;
    }
    struct rkv_bytes terms = rkv_terms_write(config);
    if (!terms.data)
        rkv_image_fail(image, TERMS);
    rkv_image_append(image, TERMS, terms.data, terms.size);
    free((void *)terms.data);
    return image;
}

void rkv_fd_store_put(struct rkv_image *image)
{
    struct rkv_error error;
    enum rkv_status status = rkv_image_seal(image, &error);
    size_t count;
    const int *fds = rkv_image_descriptors(image, &count);
    if (status == RKV_OK && count > number_in("FDSTORE"))
        status = rkv_fail(&error, RKV_FULL,
                          "it needs FileDescriptorStoreMax and FDSTORE to be at least %zu", count);
    for (size_t i = 0; status == RKV_OK && i < count; i++) {
        char state[64];
        rkv_format(state, sizeof state, "FDSTORE=1\nFDNAME=" NAME "%zu", i);
        status = rkv_notify_with(state, fds[i], &error);
    }
    if (status != RKV_OK)
        report_loss(error.text);
}

void rkv_fd_store_clear(void)
{
    while (stored_count) {
        char state[64];
        rkv_format(state, sizeof state, "FDSTOREREMOVE=1\nFDNAME=" NAME "%zu", --stored_count);
        rkv_notify(state);
    }
}

/* Puts the descriptors that have our names in their places, and returns how many there are. */
static size_t collect(int fds[DESCRIPTORS_MAX])
{
    const char *name = getenv("LISTEN_FDNAMES");
    uint64_t passed = number_in("LISTEN_PID") == (uint64_t)getpid() ? number_in("LISTEN_FDS") : 0;
    size_t count = 0;
    for (size_t i = 0; i < DESCRIPTORS_MAX; i++)
        fds[i] = -1;
    for (int fd = FIRST_PASSED_FD; name && passed--; fd++) {
        uint64_t place = strncmp(name, NAME, strlen(NAME)) == 0
                             ? strtoull(name + strlen(NAME), NULL, 10)
                             : DESCRIPTORS_MAX;
        if (place < DESCRIPTORS_MAX && fcntl(fd, F_SETFD, FD_CLOEXEC) == 0) {
            if (fds[place] >= 0)
                close(fds[place]);
            else
                count++;
            fds[place] = fd;
            stored_count = rkv_max(stored_count, place + 1);
        }
        name = strchr(name, ':');
        name += name != NULL;
    }
    return count;
}

static enum rkv_status open_stored(struct rkv_image **image, struct rkv_error *error)
{
    int fds[DESCRIPTORS_MAX];
    size_t count = collect(fds);
    if (!count)
        return RKV_NOT_FOUND;
    if (count == stored_count)
        return rkv_image_open(fds, count, image, error);
    for (size_t i = 0; i < stored_count; i++)
        if (fds[i] >= 0)
            close(fds[i]);
    return rkv_fail(error, RKV_CORRUPT, "some of the last server's descriptors are missing");
}

struct rkv_image *rkv_fd_store_get(const struct rkv_config *config)
{
    struct rkv_error error;
    struct rkv_image *image = NULL;
    enum rkv_status status = open_stored(&image, &error);
    if (status == RKV_NOT_FOUND)
        return NULL;
    if (status == RKV_OK && rkv_image_is_claimed(image))
        status = rkv_fail(&error, RKV_CORRUPT, "a server has used it since it was stored");
    if (status != RKV_OK) {
        report_loss(error.text);
        rkv_image_close(image);
        rkv_fd_store_clear();
        return NULL;
    }
    /* The store's copies must go too, or they would hold the ports and the memory. */
    struct rkv_bytes terms = rkv_image_find(image, TERMS);
    if (rkv_terms_compare(terms, config, RKV_KEPT_LISTENER, NULL) != RKV_OK) {
        rkv_image_drop(image, RKV_KEPT_LISTENER);
        rkv_fd_store_clear();
    }
    if (rkv_terms_compare(terms, config, RKV_KEPT_MEMORY, &error) != RKV_OK) {
        report_loss(error.text);
        rkv_image_drop(image, RKV_KEPT_MEMORY);
        rkv_fd_store_clear();
    }
    return image;
}
