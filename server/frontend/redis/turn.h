/* A client's turns, and its end. */
#ifndef RKV_SERVER_RESP_TURN_H
#define RKV_SERVER_RESP_TURN_H

#include "server/frontend/redis/input.h"

/* Whether it is shut, and closing its socket can no longer cost it a reply. */
bool rkv_client_has_left(const struct rkv_resp_client *client);

/* Drops the commands that have not begun. The others are answered, and then it is closed. Not while
 * it is being served. */
void rkv_client_dismiss(struct rkv_resp_client *client);

/* ---- The client may be freed on return from any of these */

void rkv_client_serve(struct rkv_task *turn);

/* Wakes it from now on when its socket is readable; with `room`, also when that is writable. Closes
 * it, and returns false, if that fails. */
bool rkv_client_watch(struct rkv_resp_client *client, bool room);

/* `why` is for the log, and may be NULL. */
void rkv_client_close(struct rkv_resp_client *client, const char *why);

#endif
