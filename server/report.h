/* What the server tells its operator, on standard error. */
#ifndef RKV_SERVER_REPORT_H
#define RKV_SERVER_REPORT_H

enum rkv_level {
    RKV_DEBUG,
    RKV_INFO,
    RKV_WARNING,
    RKV_ERROR,
};

/* One line, from any thread. Past 100 lines in a second all but errors are dropped, so that peers
 * cannot flood the output. */
void rkv_report(enum rkv_level level, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Lines below `level` are dropped. The default is RKV_INFO. */
void rkv_report_from(enum rkv_level level);

#endif
