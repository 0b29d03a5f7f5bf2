/* The settings that change while the server runs. Any thread may use them. */
#ifndef RKV_SERVER_TUNING_H
#define RKV_SERVER_TUNING_H

#include "server/config/config.h"
#include "server/frontend/service.h"

#define RKV_TUNING_CHANGES_MAX 32

struct rkv_tuned {
    const char *name;
    char text[48];   /* as its flag takes it */
    bool is_number;  /* or else one of some words */
    uint64_t number; /* a size is in bytes */
};

struct rkv_tuning_change {
    char name[64], value[64];
};

/* Sets service->tuning, with a copy of `config`. The service's contexts are open, and no client has
 * connected. */
enum rkv_status rkv_tuning_open(struct rkv_service *service, const struct rkv_config *config,
                                struct rkv_error *error);
void rkv_tuning_close(struct rkv_tuning *tuning);

/* Gives `config` the values that are in force. */
void rkv_tuning_copy(struct rkv_tuning *tuning, struct rkv_config *config);

/* The settings count from 0. False past the last. */
bool rkv_tuning_get(struct rkv_tuning *tuning, size_t index, struct rkv_tuned *setting);

/* RKV_NOT_FOUND if there is no such setting, and RKV_UNSUPPORTED for one that needs a restart. */
enum rkv_status rkv_tuning_find(struct rkv_tuning *tuning, const char *name,
                                struct rkv_tuned *setting, struct rkv_error *error);

/* RKV_INVALID if either is too long, or is no text. */
enum rkv_status rkv_tuning_change_of(struct rkv_bytes name, struct rkv_bytes value,
                                     struct rkv_tuning_change *change, struct rkv_error *error);

/* Makes all of the changes or none, and logs that `peer` has. They last until the server ends. */
enum rkv_status rkv_tuning_set(struct rkv_tuning *tuning, const struct rkv_tuning_change *changes,
                               size_t count, const char *peer, struct rkv_error *error);

#endif
