/* Posting and polling. These are inline functions in verbs.h, which call through a table in the
 * device's context, so the layer takes their places in that table. */
#ifndef RKV_TESTS_STRICT_POST_H
#define RKV_TESTS_STRICT_POST_H

#include <infiniband/verbs.h>

void strict_post_install(struct ibv_context_ops *ops);

#endif
