/* One line of progress on standard error, if that is a terminal. */
#ifndef RKV_TOOLS_PROGRESS_H
#define RKV_TOOLS_PROGRESS_H

/* Cheap to call often: it draws at most ten times a second. For one thread only. */
void rkv_progress(const char *format, ...) __attribute__((format(printf, 1, 2)));

void rkv_progress_clear(void);

#endif
