/* A regular file is read twice, so that damage or a key that cannot be held is known before the
 * first write. A pipe can only be written as it is read. */
#include "client/tools/kvctl/import/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/tools/kvctl/import/report.h"
#include "client/tools/kvctl/record.h"
#include "client/tools/shared/file_kinds.h"
#include "common/rdb/reader.h"

#define PIECE_BYTES (256 * RKV_KIB)
#define TELLING_BYTES 512 /* of a file's start, by which its kind is known */

struct rdb_file {
    struct rkv_import_target *target;
    int descriptor;
    uint64_t size; /* 0 if unknown */
    uint64_t bytes_read;
    bool writes;
    uint8_t piece[PIECE_BYTES];
};

static enum rkv_status refuse_other_kind(struct rkv_bytes start, struct rkv_error *error)
{
    const char *text = start.data, *newline = memchr(text, '\r', start.size);
    const char *advice = rkv_foreign_file(start);
    if (!start.size)
        advice = "this is empty";
    else if (text[0] == '{')
        advice = "this is JSON; a dump of kvctl's goes to `kvctl load`";
    else if ((text[0] == '*' && newline) || memmem(text, start.size, "file appendonly", 15) ||
             memmem(text, start.size, " seq 1 type ", 12) || memmem(text, start.size, "#TS:", 4))
        advice = "this is part of an append-only file; start Redis on it, and import from that "
                 "server";
    else if (!advice)
        advice = "this is no RDB file, which begins with REDIS or VALKEY and a version";
    return rkv_fail(error, RKV_INVALID, "%s", advice);
}

static enum rkv_status read_piece(void *context, struct rkv_bytes *piece, struct rkv_error *error)
{
    struct rdb_file *file = context;
    size_t size = 0, least = file->bytes_read ? 1 : TELLING_BYTES;
    while (size < least) {
        ssize_t got = read(file->descriptor, file->piece + size, sizeof file->piece - size);
        if (got < 0 && errno != EINTR)
            return rkv_fail_errno(error, RKV_IO, errno, "read");
        if (got == 0)
            break;
        size += got > 0 ? (size_t)got : 0;
    }
    *piece = (struct rkv_bytes){file->piece, size};
    if (!file->bytes_read && !rkv_rdb_is_file(*piece))
        return refuse_other_kind((struct rkv_bytes){file->piece, rkv_min(size, TELLING_BYTES)},
                                 error);
    file->bytes_read += size;
    rkv_import_progress("%s: %s%s%s, %" PRIu64 " keys imported",
                        file->writes ? "importing" : "checking",
                        rkv_size_text(file->bytes_read).text, file->size ? " of " : "",
                        file->size ? rkv_size_text(file->size).text : "", file->target->stored);
    return RKV_OK;
}

static enum rkv_status take_entry(struct rdb_file *file, const struct rkv_rdb_entry *entry)
{
    struct rkv_import_target *target = file->target;
    int64_t ttl_ms = RKV_IMPORT_NO_TTL;
    if (entry->expiry_ms != RKV_RDB_NO_EXPIRY) {
        int64_t now_ms = (int64_t)rkv_dump_now_ms();
        ttl_ms = entry->expiry_ms > now_ms ? entry->expiry_ms - now_ms : 0;
    }
    /* Whatever an expired key held, nothing is lost with it. */
    struct rkv_rdb_value value =
        ttl_ms ? entry->value : (struct rkv_rdb_value){.kind = entry->value.kind};
    if (ttl_ms && !rkv_import_admits(target, entry->database, entry->key, value))
        return RKV_OK;
    if (!file->writes || rkv_import_must_stop(target))
        return RKV_OK;
    return rkv_import_put(target, entry->database, entry->key, value, ttl_ms);
}

static void tell_what_is_left(const struct rkv_rdb_reader *reader, uint64_t unwanted)
{
    if (unwanted)
        rkv_import_say("keys of other databases, which were left out: %" PRIu64, unwanted);
    if (reader->function_libraries)
        rkv_import_say("libraries of functions, which rdmakv does not have: %" PRIu64,
                       reader->function_libraries);
    if (reader->begins_append_only_file)
        rkv_import_say("this is the base of an append-only file, so it lacks the writes in the "
                       ".incr.aof files beside it; for those, start Redis on them and import from "
                       "that server");
}

static enum rkv_status read_all(struct rdb_file *file, const char *name, bool writes)
{
    struct rkv_import_target *target = file->target;
    struct rkv_error *error = &target->ctl->error;
    file->writes = writes;
    file->bytes_read = 0;
    rkv_import_tally_clear(&target->refused);

    struct rkv_rdb_reader reader;
    struct rkv_rdb_entry entry;
    uint64_t unwanted = 0;
    enum rkv_status writing = RKV_OK;
    enum rkv_status reading = rkv_rdb_open(&reader, read_piece, file, RKV_VALUE_BYTES_MAX, error);
    while (reading == RKV_OK && writing == RKV_OK &&
           (reading = rkv_rdb_next(&reader, &entry)) == RKV_OK)
        if (rkv_import_wants(target, entry.database))
            writing = take_entry(file, &entry);
        else
            unwanted++;
    if (reading == RKV_NOT_FOUND && writes && !rkv_import_must_stop(target)) {
        writing = rkv_import_flush(target);
        tell_what_is_left(&reader, unwanted);
    }
    rkv_rdb_close(&reader);
    if (reading == RKV_OK || reading == RKV_NOT_FOUND)
        return writing;
    return rkv_fail_within(error, reading, "%s", name);
}

static enum rkv_status import_open(struct rdb_file *file, const char *name)
{
    struct rkv_error *error = &file->target->ctl->error;
    struct stat about;
    if (fstat(file->descriptor, &about) != 0)
        return rkv_fail_errno(error, RKV_IO, errno, "read %s", name);
    if (S_ISDIR(about.st_mode))
        return rkv_fail(error, RKV_INVALID, "%s is a folder; name the RDB file, often dump.rdb",
                        name);
    if (isatty(file->descriptor))
        return rkv_fail(error, RKV_INVALID, "%s is a terminal, and no RDB file", name);
    if (S_ISREG(about.st_mode)) {
        file->size = (uint64_t)about.st_size;
        enum rkv_status status = read_all(file, name, false);
        if (status != RKV_OK || rkv_import_must_stop(file->target))
            return status;
        if (lseek(file->descriptor, -(off_t)file->bytes_read, SEEK_CUR) < 0)
            return rkv_fail_errno(error, RKV_IO, errno, "read %s again", name);
    }
    return read_all(file, name, true);
}

enum rkv_status rkv_import_file(struct rkv_import_target *target, const char *path)
{
    struct rkv_error *error = &target->ctl->error;
    bool named = strcmp(path, "-") != 0;
    /* Its end, so that a long path leaves room for the rest of a message. */
    const char *name = named ? path + strlen(path) - rkv_min(strlen(path), 80) : "standard input";
    int descriptor = named ? open(path, O_RDONLY | O_CLOEXEC) : STDIN_FILENO;
    if (descriptor < 0 && errno == ENOENT && strpbrk(path, ":@"))
        /* It may be an address with a password, and so is not shown. */
        return rkv_fail(error, RKV_INVALID,
                        "there is no such file; a server's address begins with redis://");
    if (descriptor < 0)
        return rkv_fail_errno(error, RKV_IO, errno, "open %s", name);

    struct rdb_file *file = calloc(1, sizeof *file);
    enum rkv_status status;
    if (file) {
        file->target = target;
        file->descriptor = descriptor;
        status = import_open(file, name);
    } else {
        status = rkv_import_no_memory(error);
    }
    free(file);
    if (named)
        (void)close(descriptor);
    return status;
}
