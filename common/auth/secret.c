#include "common/auth/secret.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/base/util.h"

_Static_assert(sizeof(struct rkv_secret) == crypto_auth_hmacsha256_KEYBYTES, "a whole key");
_Static_assert(RKV_PROOF_BYTES == crypto_auth_hmacsha256_BYTES, "a whole tag");

struct contents {
    uint8_t bytes[RKV_SECRET_FILE_BYTES_MAX + 1];
    size_t size;
};

static bool sodium_works;

static void start_sodium(void)
{
    sodium_works = sodium_init() >= 0;
}

static enum rkv_status read_all(int fd, const char *path, struct contents *file,
                                struct rkv_error *error)
{
    struct stat about;
    if (fstat(fd, &about) != 0 || !S_ISREG(about.st_mode))
        return rkv_fail(error, RKV_DENIED, "the secret file %s is not a regular file", path);
    while (file->size < sizeof file->bytes) {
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

static enum rkv_status split(const struct contents *file, const char *path,
                             struct rkv_secrets *secrets, struct rkv_error *error)
{
    /* Random bytes may hold a newline, and cutting there would leave two weak secrets. */
    bool has_lines = rkv_is_text((struct rkv_bytes){file->bytes, file->size});
    *secrets = (struct rkv_secrets){.shortest_bytes = SIZE_MAX};
    for (const uint8_t *line = file->bytes, *end = line + file->size, *next; line < end;
         line = next) {
        const uint8_t *newline = has_lines ? memchr(line, '\n', (size_t)(end - line)) : NULL;
        next = newline ? newline + 1 : end;
        size_t size = (size_t)(next - line);
        size -= line[size - 1] == '\n';
        size -= size && line[size - 1] == '\r';
        size_t blanks = 0;
        while (blanks < size && (line[blanks] == ' ' || line[blanks] == '\t'))
            blanks++;
        if (blanks == size)
            continue;
        if (secrets->count == RKV_SECRETS_MAX)
            return rkv_fail(error, RKV_DENIED,
                            "the secret file %s has over %d lines, and each line is a secret", path,
                            RKV_SECRETS_MAX);
        secrets->list[secrets->count++] = rkv_secret_derive((struct rkv_bytes){line, size});
        secrets->shortest_bytes = rkv_min(secrets->shortest_bytes, size);
    }
    if (secrets->count == 0)
        return rkv_fail(error, RKV_DENIED,
                        "the secret file %s is empty; make a secret with `head -c 24 /dev/urandom "
                        "| base64`",
                        path);
    return RKV_OK;
}

enum rkv_status rkv_secrets_read(const char *path, struct rkv_secrets *secrets,
                                 struct rkv_error *error)
{
    /* Only once, since it takes a lock that a child of fork() could find held. */
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (pthread_once(&once, start_sodium) != 0 || !sodium_works)
        return rkv_fail(error, RKV_NO_RESOURCES, "libsodium could not start");
    /* Opening a pipe would otherwise wait for its writer. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return rkv_fail_errno(error,
                              errno == EMFILE || errno == ENFILE ? RKV_NO_RESOURCES : RKV_DENIED,
                              errno, "cannot open the secret file %s", path);
    struct contents file = {0};
    enum rkv_status status = read_all(fd, path, &file, error);
    close(fd);
    if (status == RKV_OK)
        status = split(&file, path, secrets, error);
    rkv_secret_wipe(&file, sizeof file);
    return status;
}

struct rkv_secret rkv_secret_derive(struct rkv_bytes text)
{
    struct rkv_secret secret;
    RKV_ASSERT(crypto_hash_sha256(secret.key, text.size ? text.data : "", text.size) == 0);
    return secret;
}

struct rkv_proof rkv_secret_prove(const struct rkv_secret *secret, const char *transport,
                                  const struct rkv_challenge *challenge)
{
    char message[32 + RKV_CHALLENGE_BYTES];
    size_t used = rkv_format(message, 32, "rdmakv %s ", transport);
    memcpy(message + used, challenge->bytes, RKV_CHALLENGE_BYTES);
    struct rkv_proof proof;
    RKV_ASSERT(crypto_auth_hmacsha256(proof.bytes, (const uint8_t *)message,
                                      used + RKV_CHALLENGE_BYTES, secret->key) == 0);
    return proof;
}

void rkv_secret_wipe(void *memory, size_t bytes)
{
    sodium_memzero(memory, bytes);
}
