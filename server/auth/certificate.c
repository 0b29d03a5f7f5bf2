#include "server/auth/certificate.h"

#include <inttypes.h>
#include <openssl/ssl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/config/tls.h"
#include "server/runtime/report.h"

struct rkv_certificate {
    const struct rkv_config *config;
    pthread_mutex_t mutex;
    SSL_CTX *context;
    _Atomic uint64_t expires_s; /* Unix time */
    _Atomic uint64_t failures, reloads, failed_reloads;
};

static time_t unix_time(const ASN1_TIME *time)
{
    struct tm parts;
    time_t seconds = ASN1_TIME_to_tm(time, &parts) == 1 ? timegm(&parts) : 0;
    return seconds > 0 ? seconds : 0;
}

/* A certificate that is out of date is no reason to keep clients of other transports out. */
static void describe(const struct rkv_config *config, const X509 *own, time_t expires)
{
    char day[32] = "an unknown day";
    struct tm parts;
    if (gmtime_r(&expires, &parts))
        (void)strftime(day, sizeof day, "%F %T UTC", &parts);
    if (expires < time(NULL))
        rkv_report(RKV_ERROR, "the TLS certificate in %s expired at %s; clients will refuse it",
                   config->tls_cert_file, day);
    else if (unix_time(X509_get0_notBefore(own)) > time(NULL))
        rkv_report(RKV_WARNING, "the TLS certificate in %s is not valid yet, by this host's clock",
                   config->tls_cert_file);
    rkv_report(RKV_INFO, "TCP needs TLS; the certificate is good until %s, and clients need %s",
               day, rkv_config_demands_certificates(config) ? "one too" : "none");

    const char *key_file = *config->tls_key_file ? config->tls_key_file : config->tls_cert_file;
    struct stat about;
    if (stat(key_file, &about) == 0 && about.st_mode & (S_IROTH | S_IWOTH))
        rkv_report(RKV_WARNING, "the TLS key in %s is open to all users; run chmod o= on it",
                   key_file);
}

static enum rkv_status load(struct rkv_certificate *certificate, struct rkv_error *error)
{
    const struct rkv_config *config = certificate->config;
    struct rkv_tls_files files = rkv_config_tls_files(config);
    SSL_CTX *context;
    enum rkv_status status = rkv_tls_context_open(
        &files,
        rkv_config_demands_certificates(config) ? RKV_TLS_SERVER_OF_CERTIFIED : RKV_TLS_SERVER,
        &context, error);
    if (status != RKV_OK)
        return status == RKV_DENIED ? RKV_INVALID : status;
    const X509 *own = SSL_CTX_get0_certificate(context);
    time_t expires = unix_time(X509_get0_notAfter(own));
    describe(config, own, expires);
    rkv_lock(&certificate->mutex);
    SSL_CTX *old = certificate->context;
    certificate->context = context;
    rkv_unlock(&certificate->mutex);
    certificate->expires_s = (uint64_t)expires;
    SSL_CTX_free(old);
    return RKV_OK;
}

enum rkv_status rkv_certificate_open(const struct rkv_config *config,
                                     struct rkv_certificate **certificate, struct rkv_error *error)
{
    *certificate = NULL;
    if (!rkv_config_has_tls(config))
        return RKV_OK;
    struct rkv_certificate *made = malloc(sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the TLS certificate");
    *made = (struct rkv_certificate){.config = config, .mutex = PTHREAD_MUTEX_INITIALIZER};
    enum rkv_status status = load(made, error);
    if (status == RKV_OK)
        *certificate = made;
    else
        free(made);
    return status;
}

void rkv_certificate_close(struct rkv_certificate *certificate)
{
    if (certificate)
        SSL_CTX_free(certificate->context);
    free(certificate);
}

void rkv_certificate_reload(struct rkv_certificate *certificate)
{
    struct rkv_error error;
    if (!certificate)
        return;
    if (load(certificate, &error) == RKV_OK) {
        certificate->reloads++;
    } else {
        rkv_report(RKV_ERROR, "keeping the old TLS files: %s", error.text);
        certificate->failed_reloads++;
    }
}

enum rkv_status rkv_certificate_accept(struct rkv_certificate *certificate, int fd,
                                       enum rkv_protocol own, uint16_t iwarp_port,
                                       struct rkv_tls_stream **stream, struct rkv_error *error)
{
    *stream = NULL;
    if (!certificate)
        return RKV_OK;
    rkv_lock(&certificate->mutex);
    enum rkv_status status =
        rkv_tls_accept(certificate->context, fd, own, iwarp_port, stream, error);
    rkv_unlock(&certificate->mutex);
    return status;
}

void rkv_certificate_release(struct rkv_certificate *certificate, struct rkv_tls_stream *stream)
{
    enum rkv_status status = stream ? rkv_tls_check(stream, NULL) : RKV_OK;
    if (status != RKV_OK && status != RKV_UNAVAILABLE)
        certificate->failures++;
    rkv_tls_close(stream);
}

size_t rkv_certificate_stats(struct rkv_certificate *certificate, char *out, size_t capacity)
{
    if (!certificate)
        return rkv_format(out, capacity, "tls no\n");
    return rkv_format(out, capacity,
                      "tls yes\ntls_expires_ms %" PRIu64 "\ntls_failures %" PRIu64
                      "\ntls_reloads %" PRIu64 "\ntls_failed_reloads %" PRIu64 "\n",
                      certificate->expires_s * 1000, certificate->failures, certificate->reloads,
                      certificate->failed_reloads);
}
