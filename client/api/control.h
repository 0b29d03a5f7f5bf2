/* An operator's actions on one server, for kvctl. RKV_FRAME_CONTROL lists them. */
#ifndef RKV_CLIENT_CONTROL_H
#define RKV_CLIENT_CONTROL_H

#include "rdmakv.h"

#define RKV_CONTROL_BYTES_MAX 4000 /* so that any link carries it in one frame */

/* Each of the words has a zero byte after it. The text lasts as for rkv_get(). */
enum rkv_status rkv_control(struct rkv_client *client, struct rkv_bytes words, const char **text);

#endif
