/* The terminal, taken over for a full-screen view and always given back. */
#ifndef RKV_KVCTL_SCREEN_H
#define RKV_KVCTL_SCREEN_H

#include <signal.h>
#include <stdbool.h>
#include <termios.h>

#include "common/base/error.h"

struct rkv_screen {
    struct termios modes; /* as they were found */
    sigset_t mask;        /* likewise */
    int signals;
    unsigned rows, columns;
    unsigned row; /* the next to be drawn */
};

enum rkv_screen_event {
    RKV_SCREEN_TIME, /* the deadline has come */
    RKV_SCREEN_REDRAW,
    RKV_SCREEN_QUIT,
};

enum rkv_status rkv_screen_open(struct rkv_screen *screen, struct rkv_error *error);
void rkv_screen_close(struct rkv_screen *screen);

/* Even with a deadline that has passed, it takes in keys and signals. */
enum rkv_screen_event rkv_screen_wait(struct rkv_screen *screen, uint64_t deadline_ns);

/* A frame is any number of lines and a footer. What does not fit is cut. */
void rkv_screen_begin(struct rkv_screen *screen);
void rkv_screen_line(struct rkv_screen *screen, bool strong, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void rkv_screen_end(struct rkv_screen *screen, const char *footer);

#endif
