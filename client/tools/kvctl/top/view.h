/* What kvctl top knows of each server, and how it shows that. */
#ifndef RKV_KVCTL_VIEW_H
#define RKV_KVCTL_VIEW_H

#include "client/tools/kvctl/top/screen.h"

struct rkv_top_server {
    char name[320];
    struct rkv_client *client;
    char *stats, *earlier; /* its last two answers; NULL for each that is lacking */
    struct rkv_error trouble;
};

void rkv_view_draw(struct rkv_screen *screen, const char *url, const struct rkv_top_server *servers,
                   size_t count);

#endif
