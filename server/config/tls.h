/* What follows from the settings of TLS. */
#ifndef RKV_SERVER_CONFIG_TLS_H
#define RKV_SERVER_CONFIG_TLS_H

#include "common/auth/tls_files.h"
#include "server/config/config.h"

static inline bool rkv_config_has_tls(const struct rkv_config *config)
{
    return *config->tls_cert_file;
}

/* For its own ports, and for the servers that it dials. They point into `config`. */
static inline struct rkv_tls_files rkv_config_tls_files(const struct rkv_config *config)
{
    return (struct rkv_tls_files){config->tls_cert_file, config->tls_key_file, config->tls_ca_file,
                                  config->tls_server_name};
}

static inline bool rkv_config_demands_certificates(const struct rkv_config *config)
{
    return rkv_config_has_tls(config) && *config->tls_ca_file && config->tls_auth_clients;
}

/* Whether strangers are kept out, or are meant to get in. If not, only local users are admitted. */
static inline bool rkv_config_admits_remote(const struct rkv_config *config)
{
    return config->insecure || *config->secret_file || rkv_config_demands_certificates(config);
}

/* RDMA asks for no certificate, so it would be the way round one, unless it asks for a secret. */
static inline bool rkv_config_serves_rdma(const struct rkv_config *config)
{
    return config->rdma && (*config->secret_file || !rkv_config_demands_certificates(config));
}

#endif
