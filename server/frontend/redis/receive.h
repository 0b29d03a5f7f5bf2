/* When a client's socket is read. As a rule that is when its commands have run out. But many
 * clients send a whole pipeline before they read a reply, so one whose replies have backed up is
 * read ahead: otherwise each side would wait for the other. */
#ifndef RKV_SERVER_RESP_RECEIVE_H
#define RKV_SERVER_RESP_RECEIVE_H

#include "server/frontend/redis/call.h"

enum rkv_read_plan {
    RKV_READ_NOTHING, /* until something wakes the client */
    RKV_READ_LATER,   /* ask again in a millisecond */
    RKV_READ_COMMANDS,
    RKV_READ_AHEAD,
    RKV_READ_AND_DROP,
    RKV_READ_TOO_MUCH, /* its pipeline is at the limit, and it still does not read */
};

enum rkv_read_plan rkv_receive_plan(const struct rkv_resp_client *client);

/* The worker's, of RKV_RESP_READ_BYTES. NULL when memory has run out, which ends the connection. */
uint8_t *rkv_receive_buffer(struct rkv_resp_client *client);

/* Gives its next bytes, from what was read ahead or else from the socket. Perhaps none. */
size_t rkv_receive(struct rkv_resp_client *client, uint8_t *into, size_t room);

/* For RKV_READ_AHEAD and RKV_READ_AND_DROP. It uses the worker's buffer. */
void rkv_receive_ahead(struct rkv_resp_client *client);

/* Whether its long value waits for room in the arena, and more of it is wanted meanwhile. */
bool rkv_receive_awaits_value(const struct rkv_resp_client *client);

#endif
