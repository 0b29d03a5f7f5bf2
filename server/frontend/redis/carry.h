/* A Redis client's connection across a take-over. It moves between two commands, with the bytes
 * that it has sent and that were not run, and those of replies that were not sent. */
#ifndef RKV_SERVER_RESP_CARRY_H
#define RKV_SERVER_RESP_CARRY_H

#include "server/frontend/redis/client.h"

#define RKV_RESP_CLIENTS_SECTION "redis.clients"

/* While its port drains into an image, again and again until the client is closed. */
void rkv_client_hand_over(struct rkv_resp_client *client, struct rkv_image *image);

/* Takes one client's record off the front of the section. False at its end. */
bool rkv_client_next_record(struct rkv_bytes *section, struct rkv_bytes *record);

/* On its worker, for a client that has just been admitted. It may close the client. */
void rkv_client_restore(struct rkv_resp_client *client, struct rkv_bytes record);

#endif
