/* What the server tells its operator, on standard error. */
#ifndef RKV_SERVER_REPORT_H
#define RKV_SERVER_REPORT_H

#include <stdbool.h>
#include <stdint.h>

#include "common/base/error.h"

enum rkv_level {
    RKV_DEBUG,
    RKV_INFO,
    RKV_WARNING,
    RKV_ERROR,
};

/* One line, from any thread. Whatever is not printable is escaped. Past 100 lines of a level in a
 * second the rest are dropped, so that peers can neither flood the output nor crowd out errors. */
void rkv_report(enum rkv_level level, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* From now on a thread of its own writes the lines, so that rkv_report() never waits for standard
 * error. While 512 are waiting, each new one drops the oldest. exit() and a failed assertion wait
 * for those that are left, unless standard error takes none for a second. Call it once. */
enum rkv_status rkv_report_start(struct rkv_error *error);

/* Lines below `level` are dropped. The default is RKV_INFO. */
void rkv_report_from(enum rkv_level level);

/* An object a line, with time, level and message. The default is plain text. */
void rkv_report_as_json(bool json);

uint64_t rkv_reports_dropped(void);

#endif
