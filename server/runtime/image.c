#include "server/runtime/image.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "common/format/checksum.h"

#define MAGIC 0x474d49564b52 /* "RKVIMG" */
#define KINDS "descriptors"  /* the section that has a byte for each */

/* The start of the file, which every holder maps. The sections follow, with no padding. */
struct image_header {
    uint64_t magic;
    uint32_t format;
    _Atomic uint32_t claimed;
    _Atomic uint64_t stamps[2];
    uint64_t bytes, checksum; /* of the sections */
};
_Static_assert(sizeof(struct image_header) == 48, "image format");

struct section_header {
    char name[40];
    uint64_t bytes;
};
_Static_assert(sizeof(struct section_header) == 48, "image format");

struct rkv_image {
    struct image_header *header;
    uint8_t *sections;
    size_t bytes, capacity, last_section;
    int *fds; /* -1 where one was taken or dropped */
    uint8_t *kinds;
    size_t fd_count, fd_capacity;
    bool loading, mine;
    struct rkv_error failure; /* empty if there is none */
};

void rkv_image_fail(struct rkv_image *image, const char *section)
{
    if (!*image->failure.text)
        rkv_fail(&image->failure, RKV_CORRUPT,
                 image->loading ? "the last server's state lacks \"%s\", or has it in another shape"
                                : "no memory to save \"%s\" for the next server",
                 section);
}

enum rkv_status rkv_image_check(struct rkv_image *image, struct rkv_error *error)
{
    if (!*image->failure.text)
        return RKV_OK;
    enum rkv_status status =
        rkv_fail(error, image->loading ? RKV_CORRUPT : RKV_NO_RESOURCES, "%s", image->failure.text);
    *image->failure.text = '\0';
    return status;
}

bool rkv_image_is_loading(const struct rkv_image *image)
{
    return image->loading;
}

bool rkv_image_claim(struct rkv_image *image)
{
    image->mine = image->mine || !atomic_exchange(&image->header->claimed, 1);
    return image->mine;
}

bool rkv_image_is_claimed(const struct rkv_image *image)
{
    return image->header->claimed;
}

bool rkv_image_has_stamp(const struct rkv_image *image, uint64_t stamp)
{
    return image->header->stamps[0] == stamp || image->header->stamps[1] == stamp;
}

void rkv_image_set_stamps(struct rkv_image *image, uint64_t stamp, uint64_t next)
{
    image->header->stamps[0] = stamp;
    image->header->stamps[1] = next;
}

/* ---- Sections */

bool rkv_section_split(struct rkv_bytes *section, uint64_t count, struct rkv_bytes *front)
{
    if (count > section->size)
        return false;
    *front = (struct rkv_bytes){section->data, count};
    if (count)
        *section =
            (struct rkv_bytes){(const uint8_t *)section->data + count, section->size - count};
    return true;
}

bool rkv_section_read(struct rkv_bytes *section, void *to, size_t count)
{
    struct rkv_bytes front;
    if (!rkv_section_split(section, count, &front))
        return false;
    rkv_copy(to, front);
    return true;
}

struct rkv_bytes rkv_image_find(const struct rkv_image *image, const char *name)
{
    struct rkv_bytes rest = {image->sections, image->bytes}, body;
    struct section_header header;
    while (rkv_section_read(&rest, &header, sizeof header) &&
           rkv_section_split(&rest, header.bytes, &body))
        if (strncmp(header.name, name, sizeof header.name) == 0)
            return body;
    return (struct rkv_bytes){0};
}

bool rkv_image_has(const struct rkv_image *image, const char *name)
{
    return !image->loading || rkv_image_find(image, name).data;
}

/* Makes the last section longer, or begins another. NULL after a failure. */
static uint8_t *extend(struct rkv_image *image, const char *name, size_t count)
{
    struct section_header header = {0};
    RKV_ASSERT(!image->loading && strlen(name) < sizeof header.name);
    size_t needed = image->bytes + sizeof header + count;
    if (needed > image->capacity && !*image->failure.text) {
        uint8_t *grown = realloc(image->sections, 2 * needed);
        if (grown) {
            image->sections = grown;
            image->capacity = 2 * needed;
        } else {
            rkv_image_fail(image, name);
        }
    }
    if (*image->failure.text || !image->sections)
        return NULL;
    if (image->bytes)
        memcpy(&header, image->sections + image->last_section, sizeof header);
    if (strcmp(header.name, name) != 0) {
        header = (struct section_header){0};
        rkv_format(header.name, sizeof header.name, "%s", name);
        image->last_section = image->bytes;
        image->bytes += sizeof header;
    }
    header.bytes += count;
    memcpy(image->sections + image->last_section, &header, sizeof header);
    image->bytes += count;
    return image->sections + image->bytes - count;
}

void rkv_image_append(struct rkv_image *image, const char *name, const void *bytes, size_t count)
{
    uint8_t *to = extend(image, name, count);
    if (to)
        rkv_copy(to, (struct rkv_bytes){bytes, count});
}

void rkv_image_carry(struct rkv_image *image, const char *name, void *first, size_t bytes,
                     size_t count, size_t stride)
{
    if (!image->loading) {
        uint8_t *to = extend(image, name, bytes * count);
        for (size_t i = 0; to && i < count; i++)
            memcpy(to + i * bytes, (uint8_t *)first + i * stride, bytes);
        return;
    }
    struct rkv_bytes from = rkv_image_find(image, name);
    if (!from.data || from.size != bytes * count)
        rkv_image_fail(image, name);
    for (size_t i = 0; from.data && !*image->failure.text && i < count; i++)
        memcpy((uint8_t *)first + i * stride, (const uint8_t *)from.data + i * bytes, bytes);
}

/* ---- Descriptors */

static bool make_room_for_descriptors(struct rkv_image *image, size_t count)
{
    if (image->fds && image->kinds && count <= image->fd_capacity)
        return true;
    int *fds = realloc(image->fds, 2 * count * sizeof *fds);
    if (fds)
        image->fds = fds;
    uint8_t *kinds = fds ? realloc(image->kinds, 2 * count) : NULL;
    if (!kinds)
        return false;
    image->kinds = kinds;
    image->fd_capacity = 2 * count;
    return true;
}

void rkv_image_keep(struct rkv_image *image, enum rkv_kept kind, int fd)
{
    if (fd >= 0 && make_room_for_descriptors(image, image->fd_count + 1)) {
        image->kinds[image->fd_count] = (uint8_t)kind;
        image->fds[image->fd_count++] = fd;
        return;
    }
    rkv_image_fail(image, KINDS);
    if (fd >= 0)
        close(fd);
}

static int *next_of(const struct rkv_image *image, enum rkv_kept kind, size_t *cursor)
{
    while (image && *cursor < image->fd_count)
        if (image->kinds[(*cursor)++] == kind && image->fds[*cursor - 1] >= 0)
            return &image->fds[*cursor - 1];
    return NULL;
}

bool rkv_image_holds(const struct rkv_image *image, enum rkv_kept kind)
{
    return next_of(image, kind, &(size_t){0});
}

int rkv_image_copy_next(const struct rkv_image *image, enum rkv_kept kind, size_t *cursor)
{
    const int *fd = next_of(image, kind, cursor);
    return fd ? fcntl(*fd, F_DUPFD_CLOEXEC, 0) : -1;
}

int rkv_image_take_next(struct rkv_image *image, enum rkv_kept kind, size_t *cursor)
{
    int *place = next_of(image, kind, cursor), fd = place ? *place : -1;
    if (place)
        *place = -1;
    return fd;
}

void rkv_image_drop(struct rkv_image *image, enum rkv_kept kind)
{
    size_t cursor = 0;
    for (int fd; (fd = rkv_image_take_next(image, kind, &cursor)) >= 0;)
        close(fd);
}

static bool listens_at(int fd, const struct sockaddr *wanted)
{
    struct sockaddr_storage own = {0};
    if (getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) ||
        own.ss_family != wanted->sa_family)
        return false;
    if (own.ss_family == AF_UNIX) {
        const char *path = ((const struct sockaddr_un *)&own)->sun_path;
        /* A socket whose file was removed can be reached by no one. */
        return strcmp(path, ((const struct sockaddr_un *)(const void *)wanted)->sun_path) == 0 &&
               access(path, F_OK) == 0;
    }
    return memcmp((const uint8_t *)&own, (const uint8_t *)wanted,
                  own.ss_family == AF_INET6 ? sizeof(struct sockaddr_in6)
                                            : offsetof(struct sockaddr_in, sin_zero)) == 0;
}

int rkv_image_copy_listener(const struct rkv_image *image, const struct sockaddr *address)
{
    size_t cursor = 0;
    for (const int *fd; (fd = next_of(image, RKV_KEPT_LISTENER, &cursor));)
        if (listens_at(*fd, address))
            /* systemd may have made it blocking. */
            return fcntl(*fd, F_SETFL, O_NONBLOCK) ? -1 : fcntl(*fd, F_DUPFD_CLOEXEC, 0);
    return -1;
}

const int *rkv_image_descriptors(const struct rkv_image *image, size_t *count)
{
    *count = image->fd_count;
    return image->fds;
}

/* ---- The file */

static enum rkv_status map_header(struct rkv_image *image, struct rkv_error *error)
{
    void *header =
        mmap(NULL, sizeof *image->header, PROT_READ | PROT_WRITE, MAP_SHARED, image->fds[0], 0);
    if (header == MAP_FAILED)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "map the server's state");
    image->header = header;
    return RKV_OK;
}

/* Writes the sections, or while loading reads them. Returns an errno value. */
static int move_sections(struct rkv_image *image, bool reads)
{
    for (size_t done = 0; done < image->bytes;) {
        off_t offset = (off_t)(sizeof *image->header + done);
        uint8_t *at = image->sections + done;
        ssize_t moved = reads ? pread(image->fds[0], at, image->bytes - done, offset)
                              : pwrite(image->fds[0], at, image->bytes - done, offset);
        if (moved == 0 || (moved < 0 && errno != EINTR))
            return moved ? errno : EIO;
        done += moved > 0 ? (size_t)moved : 0;
    }
    return 0;
}

static enum rkv_status end_opening(enum rkv_status status, struct rkv_image *made,
                                   struct rkv_image **image)
{
    if (status == RKV_OK)
        *image = made;
    else
        rkv_image_close(made);
    return status;
}

static enum rkv_status create_file(struct rkv_image *image, struct rkv_error *error)
{
    int fd = memfd_create("rdmakv-state", MFD_CLOEXEC);
    if (fd >= 0) {
        image->kinds[0] = 0;
        image->fds[image->fd_count++] = fd;
    }
    if (fd < 0 || ftruncate(fd, sizeof *image->header))
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "create a file for the state");
    return map_header(image, error);
}

enum rkv_status rkv_image_create(struct rkv_image **image, struct rkv_error *error)
{
    struct rkv_image *made = calloc(1, sizeof *made);
    return end_opening(made && make_room_for_descriptors(made, 1)
                           ? create_file(made, error)
                           : rkv_fail(error, RKV_NO_RESOURCES, "no memory for the server's state"),
                       made, image);
}

enum rkv_status rkv_image_seal(struct rkv_image *image, struct rkv_error *error)
{
    rkv_image_append(image, KINDS, image->kinds, image->fd_count);
    enum rkv_status status = rkv_image_check(image, error);
    image->loading = true;
    if (status != RKV_OK) {
        rkv_image_drop(image, RKV_KEPT_MEMORY);
        rkv_image_drop(image, RKV_KEPT_CONNECTION);
        return status;
    }
    int code = move_sections(image, false);
    if (code)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, code, "write the server's state");
    image->header->format = RKV_IMAGE_FORMAT;
    image->header->bytes = image->bytes;
    image->header->checksum = rkv_checksum(image->sections, image->bytes, 0);
    image->header->magic = MAGIC;
    return RKV_OK;
}

static enum rkv_status read_file(struct rkv_image *image, struct rkv_error *error)
{
    static const char damaged[] = "the last server's state is damaged or incomplete";
    struct stat file;
    if (!image->fd_count || fstat(image->fds[0], &file) ||
        file.st_size < (off_t)sizeof *image->header)
        return rkv_fail(error, RKV_CORRUPT, damaged);
    enum rkv_status status = map_header(image, error);
    if (status != RKV_OK)
        return status;
    const struct image_header *header = image->header;
    RKV_ASSERT(header);
    if (header->magic == MAGIC &&
        (header->format < RKV_IMAGE_FORMAT_OLDEST || header->format > RKV_IMAGE_FORMAT))
        return rkv_fail(error, RKV_UNSUPPORTED,
                        "the last server's state has format %u, and this release reads %d to %d",
                        header->format, RKV_IMAGE_FORMAT_OLDEST, RKV_IMAGE_FORMAT);
    image->bytes = (size_t)file.st_size - sizeof *header;
    if (header->magic != MAGIC || header->bytes != image->bytes)
        return rkv_fail(error, RKV_CORRUPT, damaged);
    if (!(image->sections = malloc(image->bytes + 1)))
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the last server's state");
    if (move_sections(image, true) ||
        rkv_checksum(image->sections, image->bytes, 0) != header->checksum)
        return rkv_fail(error, RKV_CORRUPT, damaged);
    struct rkv_bytes kinds = rkv_image_find(image, KINDS);
    if (kinds.size != image->fd_count)
        return rkv_fail(error, RKV_CORRUPT, "%zu of the last server's %zu descriptors arrived",
                        image->fd_count, kinds.size);
    rkv_copy(image->kinds, kinds);
    return RKV_OK;
}

enum rkv_status rkv_image_open(const int *fds, size_t count, struct rkv_image **image,
                               struct rkv_error *error)
{
    struct rkv_image *made = calloc(1, sizeof *made);
    if (!made || !make_room_for_descriptors(made, count + 1)) {
        for (size_t i = 0; i < count; i++)
            close(fds[i]);
        rkv_image_close(made);
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the last server's state");
    }
    for (; made->fd_count < count; made->fd_count++)
        made->fds[made->fd_count] = fds[made->fd_count];
    made->loading = true;
    return end_opening(read_file(made, error), made, image);
}

void rkv_image_close(struct rkv_image *image)
{
    if (!image)
        return;
    if (image->header)
        RKV_ASSERT(munmap(image->header, sizeof *image->header) == 0);
    for (size_t i = 0; i < image->fd_count; i++)
        if (image->fds[i] >= 0)
            close(image->fds[i]);
    free(image->fds);
    free(image->kinds);
    free(image->sections);
    free(image);
}
