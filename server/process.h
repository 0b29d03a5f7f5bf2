/* The life of a process that serves: where its state comes from, what it waits for, and where its
 * state goes. */
#ifndef RKV_SERVER_PROCESS_H
#define RKV_SERVER_PROCESS_H

#include "server/config/config.h"

/* On the main thread. Returns after SIGTERM or SIGINT, or once a successor serves. */
enum rkv_status rkv_process_serve(struct rkv_config *config, bool takes_over,
                                  struct rkv_error *error);

#endif
