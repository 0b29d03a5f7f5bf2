/* Tells a service manager how the server is doing, by the protocol of sd_notify(3). */
#ifndef RKV_SERVER_NOTIFY_H
#define RKV_SERVER_NOTIFY_H

/* Sends a state such as "READY=1" to $NOTIFY_SOCKET, if that is set. A failure is only reported. */
void rkv_notify(const char *state);

#endif
