#include "server/auth/authenticator.h"

#include <inttypes.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/runtime/report.h"

#define STRONG_SECRET_BYTES 16

struct keyring {
    struct rkv_secrets write, read;
};

struct rkv_authenticator {
    const char *path, *read_only_path;
    pthread_mutex_t mutex;
    struct keyring ring;
    _Atomic uint64_t failures, reloads, failed_reloads;
};

static enum rkv_status read_file(const char *path, struct rkv_secrets *secrets,
                                 struct rkv_error *error)
{
    enum rkv_status status = rkv_secrets_read(path, secrets, error);
    if (status != RKV_OK)
        return status == RKV_DENIED ? RKV_INVALID : status;
    struct stat about;
    if (stat(path, &about) == 0 && about.st_mode & (S_IROTH | S_IWOTH))
        rkv_report(RKV_WARNING, "the secret file %s is open to all users; run chmod o= on it",
                   path);
    if (secrets->shortest_bytes < STRONG_SECRET_BYTES)
        rkv_report(RKV_WARNING, "%s has a secret of under %d bytes, which could be guessed", path,
                   STRONG_SECRET_BYTES);
    return RKV_OK;
}

static bool holds(const struct rkv_secrets *secrets, const struct rkv_secret *secret)
{
    bool found = false;
    for (unsigned i = 0; i < secrets->count; i++)
        found |= crypto_verify_32(secrets->list[i].key, secret->key) == 0;
    return found;
}

static enum rkv_status load(struct rkv_authenticator *authenticator, struct rkv_error *error)
{
    struct keyring ring = {0};
    enum rkv_status status = read_file(authenticator->path, &ring.write, error);
    if (status == RKV_OK && *authenticator->read_only_path)
        status = read_file(authenticator->read_only_path, &ring.read, error);
    for (unsigned i = 0; status == RKV_OK && i < ring.read.count; i++)
        if (holds(&ring.write, &ring.read.list[i]))
            status = rkv_fail(error, RKV_INVALID,
                              "%s and %s share a secret; give read-only clients their own",
                              authenticator->path, authenticator->read_only_path);
    if (status == RKV_OK) {
        rkv_lock(&authenticator->mutex);
        authenticator->ring = ring;
        rkv_unlock(&authenticator->mutex);
        rkv_report(RKV_INFO, "clients need a secret: %u for reading and writing, %u read-only",
                   ring.write.count, ring.read.count);
    }
    rkv_secret_wipe(&ring, sizeof ring);
    return status;
}

enum rkv_status rkv_authenticator_open(const char *path, const char *read_only_path,
                                       struct rkv_authenticator **authenticator,
                                       struct rkv_error *error)
{
    *authenticator = NULL;
    if (!*path && *read_only_path)
        return rkv_fail(error, RKV_INVALID, "--read-only-secret-file needs a --secret-file too");
    if (!*path)
        return RKV_OK;
    struct rkv_authenticator *made = malloc(sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the secrets");
    *made = (struct rkv_authenticator){
        .path = path, .read_only_path = read_only_path, .mutex = PTHREAD_MUTEX_INITIALIZER};
    enum rkv_status status = load(made, error);
    if (status == RKV_OK)
        *authenticator = made;
    else
        rkv_authenticator_close(made);
    return status;
}

void rkv_authenticator_close(struct rkv_authenticator *authenticator)
{
    if (authenticator)
        rkv_secret_wipe(&authenticator->ring, sizeof authenticator->ring);
    free(authenticator);
}

void rkv_authenticator_reload(struct rkv_authenticator *authenticator)
{
    struct rkv_error error;
    if (!authenticator) {
        rkv_report(RKV_INFO, "SIGHUP reloads no secrets, since there is no --secret-file");
    } else if (load(authenticator, &error) == RKV_OK) {
        authenticator->reloads++;
    } else {
        rkv_report(RKV_ERROR, "keeping the old secrets: %s", error.text);
        authenticator->failed_reloads++;
    }
}

static enum rkv_access verdict(struct rkv_authenticator *authenticator, bool writes, bool reads)
{
    authenticator->failures += !writes && !reads;
    return writes ? RKV_ACCESS_WRITE : reads ? RKV_ACCESS_READ : RKV_ACCESS_NONE;
}

enum rkv_access rkv_authenticator_check_password(struct rkv_authenticator *authenticator,
                                                 struct rkv_bytes password)
{
    if (!authenticator)
        return RKV_ACCESS_WRITE;
    struct rkv_secret given = rkv_secret_derive(password);
    rkv_lock(&authenticator->mutex);
    bool writes = holds(&authenticator->ring.write, &given),
         reads = holds(&authenticator->ring.read, &given);
    rkv_unlock(&authenticator->mutex);
    rkv_secret_wipe(&given, sizeof given);
    return verdict(authenticator, writes, reads);
}

static bool proves(const struct rkv_secrets *secrets, const char *transport,
                   const struct rkv_challenge *challenge, const struct rkv_proof *proof,
                   struct rkv_secret *proved)
{
    bool found = false;
    for (unsigned i = 0; i < secrets->count; i++) {
        struct rkv_proof right = rkv_secret_prove(&secrets->list[i], transport, challenge);
        if (crypto_verify_32(right.bytes, proof->bytes) == 0) {
            *proved = secrets->list[i];
            found = true;
        }
    }
    return found;
}

enum rkv_access rkv_authenticator_check_proof(struct rkv_authenticator *authenticator,
                                              const char *transport,
                                              const struct rkv_challenge *challenge,
                                              const struct rkv_proof *proof,
                                              struct rkv_secret *proved)
{
    if (!authenticator)
        return RKV_ACCESS_WRITE;
    rkv_lock(&authenticator->mutex);
    bool writes = proves(&authenticator->ring.write, transport, challenge, proof, proved);
    bool reads = proves(&authenticator->ring.read, transport, challenge, proof, proved);
    rkv_unlock(&authenticator->mutex);
    return verdict(authenticator, writes, reads);
}

size_t rkv_authenticator_stats(struct rkv_authenticator *authenticator, char *out, size_t capacity)
{
    return rkv_format(out, capacity,
                      "auth_required %s\nauth_failures %" PRIu64 "\nauth_reloads %" PRIu64
                      "\nauth_failed_reloads %" PRIu64 "\n",
                      authenticator ? "yes" : "no", authenticator ? authenticator->failures : 0,
                      authenticator ? authenticator->reloads : 0,
                      authenticator ? authenticator->failed_reloads : 0);
}
