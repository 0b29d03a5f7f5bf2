/* What an import tells its user while it runs, on standard error. */
#ifndef RKV_KVCTL_IMPORT_REPORT_H
#define RKV_KVCTL_IMPORT_REPORT_H

/* A line that stays. */
void rkv_import_say(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* In place on a terminal, and otherwise a line every 5 s. */
void rkv_import_progress(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
