/* Files of secrets and passwords, as editors save them. docs/reference/security.md has the rules.
 */
#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/auth/secret.h"
#include "common/base/text.h"
#include "common/base/util.h"

struct secret_file {
    /* UTF-16 grows by up to a half as UTF-8. */
    uint8_t bytes[RKV_SECRET_FILE_BYTES_MAX * 3 / 2];
    size_t size;
    bool is_text;
    struct rkv_bytes secrets[RKV_SECRETS_MAX]; /* within `bytes` */
    unsigned count;
};

static bool starts_with(struct rkv_bytes text, const char *start)
{
    return text.size >= strlen(start) && memcmp(text.data, start, strlen(start)) == 0;
}

static bool ends_with(struct rkv_bytes text, const char *end)
{
    return text.size >= strlen(end) &&
           memcmp((const char *)text.data + text.size - strlen(end), end, strlen(end)) == 0;
}

static enum rkv_status read_all(int fd, const char *path, struct secret_file *file,
                                struct rkv_error *error)
{
    struct stat about;
    if (fstat(fd, &about) != 0 || !S_ISREG(about.st_mode))
        return rkv_fail(error, RKV_DENIED, "the secret file %s is not a regular file", path);
    while (file->size <= RKV_SECRET_FILE_BYTES_MAX) {
        ssize_t got = read(fd, file->bytes + file->size, sizeof file->bytes - file->size);
        if (got == 0)
            return RKV_OK;
        if (got > 0)
            file->size += (size_t)got;
        else if (errno != EINTR)
            return rkv_fail_errno(error, RKV_DENIED, errno, "cannot read the secret file %s", path);
    }
    return rkv_fail(error, RKV_DENIED, "the secret file %s is over %d bytes long", path,
                    RKV_SECRET_FILE_BYTES_MAX);
}

static enum rkv_status convert_utf16(struct secret_file *file, const char *path,
                                     struct rkv_error *error)
{
    struct rkv_bytes whole = {file->bytes, file->size};
    if (!starts_with(whole, "\xff\xfe") && !starts_with(whole, "\xfe\xff"))
        return RKV_OK;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return rkv_fail_errno(error, RKV_DENIED, errno,
                              "the secret file %s is UTF-16; save it as UTF-8", path);
    char text[sizeof file->bytes], *in = (char *)file->bytes, *out = text;
    size_t in_left = file->size, out_left = sizeof text;
    /* If this fails, they are random bytes that happen to begin with a byte order mark. */
    if (iconv(converter, &in, &in_left, &out, &out_left) != (size_t)-1) {
        file->size = sizeof text - out_left;
        memcpy(file->bytes, text, file->size);
    }
    (void)iconv_close(converter); /* fails only for a bad handle */
    rkv_secret_wipe(text, sizeof text);
    return RKV_OK;
}

/* Takes off what an editor or a paste leaves around a line, and no one can see. */
static struct rkv_bytes trim(struct rkv_bytes line)
{
    static const char *const blanks[] = {" ", "\t", "\u00a0", "\u200b", "\ufeff"};
    for (size_t before = 0; before != line.size;) {
        before = line.size;
        for (size_t i = 0; i < RKV_COUNT(blanks); i++) {
            size_t bytes = strlen(blanks[i]);
            if (starts_with(line, blanks[i]))
                line = (struct rkv_bytes){(const char *)line.data + bytes, line.size - bytes};
            if (ends_with(line, blanks[i]))
                line.size -= bytes;
        }
    }
    return line;
}

/* The line at *at, trimmed. It ends with LF, CRLF or CR. */
static struct rkv_bytes next_line(const struct secret_file *file, size_t *at)
{
    size_t start = *at, end = start;
    while (end < file->size && file->bytes[end] != '\n' && file->bytes[end] != '\r')
        end++;
    *at = end + 1 + starts_with((struct rkv_bytes){file->bytes + end, file->size - end}, "\r\n");
    return trim((struct rkv_bytes){file->bytes + start, end - start});
}

/* Base64 may begin with two slashes, so those need a space after them. */
static bool is_comment(struct rkv_bytes line)
{
    return starts_with(line, "#") || starts_with(line, ";") || starts_with(line, "// ") ||
           (line.size == 2 && starts_with(line, "//"));
}

static bool has_trailing_comment(struct rkv_bytes line)
{
    const char *text = line.data;
    for (size_t at = 1; at < line.size; at++)
        if ((text[at - 1] == ' ' || text[at - 1] == '\t') &&
            is_comment((struct rkv_bytes){text + at, line.size - at}))
            return true;
    return false;
}

/* A comment need not be UTF-8, since it may be in an editor's own code page. */
static bool holds_text(const struct secret_file *file)
{
    for (size_t at = 0; at < file->size; at++)
        if (file->bytes[at] < ' ' && !memchr("\t\r\n", file->bytes[at], 3))
            return false;
    bool has_secret = false;
    for (size_t at = 0; at < file->size;) {
        struct rkv_bytes line = next_line(file, &at);
        if (!is_comment(line) && !rkv_is_text(line))
            return false;
        has_secret |= line.size && !is_comment(line);
    }
    return has_secret || rkv_is_text((struct rkv_bytes){file->bytes, file->size});
}

static enum rkv_status split_lines(struct secret_file *file, const char *path,
                                   struct rkv_error *error)
{
    bool has_comment = false;
    for (size_t at = 0, number = 1; at < file->size; number++) {
        struct rkv_bytes line = next_line(file, &at);
        has_comment |= is_comment(line);
        if (line.size == 0 || is_comment(line))
            continue;
        if (has_trailing_comment(line))
            return rkv_fail(error, RKV_DENIED,
                            "line %zu of the secret file %s seems to end in a comment; give a "
                            "comment a line of its own",
                            number, path);
        if (starts_with(line, "-----BEGIN "))
            return rkv_fail(error, RKV_DENIED,
                            "the secret file %s is a PEM file, whose first line anyone could "
                            "guess; " RKV_MAKE_A_SECRET,
                            path);
        if (file->count == RKV_SECRETS_MAX)
            return rkv_fail(error, RKV_DENIED,
                            "the secret file %s has over %d lines, and each line is a secret", path,
                            RKV_SECRETS_MAX);
        file->secrets[file->count++] = line;
    }
    if (file->count > 0)
        return RKV_OK;
    return rkv_fail(error, RKV_DENIED, "the secret file %s %s; " RKV_MAKE_A_SECRET, path,
                    has_comment ? "has only comments, which are lines that begin with #, ; or //"
                                : "is empty");
}

/* The caller wipes `file`, which starts as zeros. */
static enum rkv_status load(const char *path, struct secret_file *file, struct rkv_error *error)
{
    /* Opening a pipe would otherwise wait for its writer. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return rkv_fail_errno(error,
                              errno == EMFILE || errno == ENFILE ? RKV_NO_RESOURCES : RKV_DENIED,
                              errno, "cannot open the secret file %s", path);
    enum rkv_status status = read_all(fd, path, file, error);
    close(fd);
    if (status == RKV_OK)
        status = convert_utf16(file, path, error);
    if (status != RKV_OK)
        return status;
    file->is_text = holds_text(file);
    if (file->is_text)
        return split_lines(file, path, error);
    /* Random bytes may hold a newline, and cutting there would leave two weak secrets. */
    struct rkv_bytes whole = {file->bytes, file->size};
    whole.size -= ends_with(whole, "\n");
    whole.size -= ends_with(whole, "\r");
    file->secrets[file->count++] = whole;
    return RKV_OK;
}

enum rkv_status rkv_secrets_read(const char *path, struct rkv_secrets *secrets,
                                 struct rkv_error *error)
{
    struct secret_file file = {0};
    enum rkv_status status = rkv_secret_init(error);
    if (status == RKV_OK)
        status = load(path, &file, error);
    if (status == RKV_OK) {
        *secrets = (struct rkv_secrets){.count = file.count, .shortest_bytes = SIZE_MAX};
        for (unsigned i = 0; i < file.count; i++) {
            secrets->list[i] = rkv_secret_derive(file.secrets[i]);
            secrets->shortest_bytes = rkv_min(secrets->shortest_bytes, file.secrets[i].size);
        }
    }
    rkv_secret_wipe(&file, sizeof file);
    return status;
}

enum rkv_status rkv_password_read(const char *path, char *password, size_t capacity,
                                  struct rkv_error *error)
{
    struct secret_file file = {0};
    enum rkv_status status = load(path, &file, error);
    struct rkv_bytes first = file.secrets[0];
    if (status == RKV_OK && (!file.is_text || first.size >= capacity))
        status = rkv_fail(error, RKV_DENIED, "the password in %s must be 1 to %zu bytes of text",
                          path, capacity - 1);
    if (status == RKV_OK) {
        rkv_copy(password, first);
        password[first.size] = '\0';
    }
    rkv_secret_wipe(&file, sizeof file);
    return status;
}
