/* From a socket's bytes to commands. A client reads into its worker's buffer, and has one of its
 * own only for what is left at the end of a turn. */
#ifndef RKV_SERVER_RESP_INPUT_H
#define RKV_SERVER_RESP_INPUT_H

#include "server/frontend/redis/receive.h"

/* Reads once, and runs what there is. */
void rkv_input_run(struct rkv_resp_client *client);

/* Whether that could do more at once with what has been read. */
bool rkv_input_has_work(const struct rkv_resp_client *client);

/* Each command that has not begun gets an error, and the connection ends after the last. */
void rkv_input_refuse_rest(struct rkv_resp_client *client, enum rkv_refusal refusal);

void rkv_input_release(struct rkv_resp_client *client);

#endif
