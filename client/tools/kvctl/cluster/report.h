/* A member's answer to a cluster command, for people. A field that it lacks reads as empty or 0. */
#ifndef RKV_KVCTL_CLUSTER_REPORT_H
#define RKV_KVCTL_CLUSTER_REPORT_H

#include <jansson.h>

#include "client/tools/kvctl/command.h"

const char *rkv_report_text(const json_t *object, const char *name);
uint64_t rkv_report_number(const json_t *object, const char *name);
bool rkv_report_flag(const json_t *object, const char *name);

/* What keeps the cluster from having settled. `work` changes while anything advances. */
struct rkv_holdup {
    char text[RKV_ERROR_BYTES];
    uint64_t work;
};

struct rkv_holdup rkv_report_holdup(const json_t *report);

/* What an operator must mend, since the cluster cannot: etcd's trouble, a shard that refuses
 * writes, or a server that is down. Its text is empty if there is none. */
struct rkv_holdup rkv_report_fault(const json_t *report);

/* Why this shard refuses writes, and the remedy; empty if it has the copies for them. */
struct rkv_holdup rkv_report_lack(const json_t *shard);

/* Whether this server is a primary. */
bool rkv_report_leads(const json_t *report, const char *address);

void rkv_report_print(struct rkv_ctl *ctl, const json_t *report);

/* One line of an answer. */
void rkv_report_line(struct rkv_ctl *ctl, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#endif
