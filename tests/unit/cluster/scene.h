/* A view that tests edit, as etcd and the members would. */
#ifndef RKV_TESTS_UNIT_CLUSTER_SCENE_H
#define RKV_TESTS_UNIT_CLUSTER_SCENE_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/cluster/admin/plan.h"

extern struct rkv_cluster_view scene;
extern struct rkv_plan scene_plan; /* of the latest command */

/* No cluster, and spares at these addresses, which have spaces between them. */
void scene_begin(const char *addresses);

/* A new run of that server. */
struct rkv_presence *scene_start(const char *address);
void scene_kill(const char *address);

/* Every running replica gets in sync. */
void scene_sync(void);

/* The move under way is completed, or undone. */
void scene_end_move(void);

/* The first must succeed, and is stored. The second must be refused with these words. */
void scene_order(const char *command);
void scene_refuse(const char *command, const char *words);

void assert_says(const struct rkv_error *error, const char *words);

#endif
