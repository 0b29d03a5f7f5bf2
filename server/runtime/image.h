/* What a server that stops leaves for the next: named sections of bytes, and descriptors of its
 * memory and sockets. docs/internals/take-over.md has the format, and the rules for changing it.
 *
 * An image is first saved to, then sealed, and from then on loaded from. A part has one function
 * for both directions, so the two cannot come to differ. A failure sticks, and later calls do
 * nothing; rkv_image_check() reports it. It is for one thread at a time. */
#ifndef RKV_SERVER_RUNTIME_IMAGE_H
#define RKV_SERVER_RUNTIME_IMAGE_H

#include <stdbool.h>
#include <sys/socket.h>

#include "common/base/error.h"

/* A release saves the first, and loads both and all between them. */
#define RKV_IMAGE_FORMAT 2
#define RKV_IMAGE_FORMAT_OLDEST 2

enum rkv_kept {
    RKV_KEPT_LISTENER = 1,
    RKV_KEPT_MEMORY = 2,
    RKV_KEPT_CONNECTION = 3,
};

struct rkv_image;

enum rkv_status rkv_image_create(struct rkv_image **image, struct rkv_error *error);

/* After a failure it can still be loaded from, by this process alone. It then has no memory and no
 * connections, unless only the writing of its file failed. */
enum rkv_status rkv_image_seal(struct rkv_image *image, struct rkv_error *error);

/* All that another process needs of a sealed image, in order. Its own file is the first. */
const int *rkv_image_descriptors(const struct rkv_image *image, size_t *count);

/* Takes over those descriptors, even if it fails. */
enum rkv_status rkv_image_open(const int *fds, size_t count, struct rkv_image **image,
                               struct rkv_error *error);

/* Accepts NULL. */
void rkv_image_close(struct rkv_image *image);

bool rkv_image_is_loading(const struct rkv_image *image);
void rkv_image_fail(struct rkv_image *image, const char *section);

/* Returns the first failure since the last call. */
enum rkv_status rkv_image_check(struct rkv_image *image, struct rkv_error *error);

/* ---- What all processes that have the image see alike */

/* Only one process ever gets true, and only that one may change the memory or use a connection. */
bool rkv_image_claim(struct rkv_image *image);
bool rkv_image_is_claimed(const struct rkv_image *image);

/* The memory agrees with a data directory that has either of two stamps, so a process may die while
 * it takes the directory from one to the next. The directory's lock guards them. 0 is none. */
bool rkv_image_has_stamp(const struct rkv_image *image, uint64_t stamp);
void rkv_image_set_stamps(struct rkv_image *image, uint64_t stamp, uint64_t next);

/* ---- Sections. A name has at most 39 bytes. */

/* Saves or loads `count` pointer-free values of `bytes` each, which lie `stride` apart. */
void rkv_image_carry(struct rkv_image *image, const char *name, void *first, size_t bytes,
                     size_t count, size_t stride);

/* One value, which may be an array; and one member of each of an array's elements. */
#define RKV_CARRY(image, name, value) rkv_image_carry(image, name, &(value), sizeof(value), 1, 0)
#define RKV_CARRY_EACH(image, name, array, count, member)                                          \
    rkv_image_carry(image, name, &(array)[0].member, sizeof(array)[0].member, count,               \
                    sizeof(array)[0])

/* For a section that an earlier release did not save: true while saving, or if it is there. */
bool rkv_image_has(const struct rkv_image *image, const char *name);

/* For a section of any length. No other may be saved between its appends. It is empty if absent. */
void rkv_image_append(struct rkv_image *image, const char *name, const void *bytes, size_t count);
struct rkv_bytes rkv_image_find(const struct rkv_image *image, const char *name);

/* Each takes bytes off the front of a section, or returns false if it has too few. */
bool rkv_section_split(struct rkv_bytes *section, uint64_t count, struct rkv_bytes *front);
bool rkv_section_read(struct rkv_bytes *section, void *to, size_t count);

/* ---- Descriptors. Those of one kind keep their order. */

/* Takes it over. */
void rkv_image_keep(struct rkv_image *image, enum rkv_kept kind, int fd);

/* Accepts NULL. */
bool rkv_image_holds(const struct rkv_image *image, enum rkv_kept kind);
void rkv_image_drop(struct rkv_image *image, enum rkv_kept kind);

/* The next of a kind, as a copy or as itself; -1 if there is none. *cursor starts at 0. */
int rkv_image_copy_next(const struct rkv_image *image, enum rkv_kept kind, size_t *cursor);
int rkv_image_take_next(struct rkv_image *image, enum rkv_kept kind, size_t *cursor);

/* A copy of the socket that listens at this address, or -1. Accepts a NULL image. */
int rkv_image_copy_listener(const struct rkv_image *image, const struct sockaddr *address);

#endif
