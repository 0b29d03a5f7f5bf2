/* LMDB trusts its pages, so a damaged one can make it fault or fail an assertion. A guard turns
 * that into a return. Faults outside a guard go to whatever handled them before. */
#ifndef RKV_SERVER_DISK_GUARD_H
#define RKV_SERVER_DISK_GUARD_H

#include <stdbool.h>

void rkv_guard_install(void);

/* Returns false if run() was cut short, so run() must hold no lock or memory of its own. */
bool rkv_guard(void (*run)(void *context), void *context);

/* Cuts short the guard that this thread is in. Returns only if there is none. */
void rkv_guard_escape(void);

/* Bracket code that is not ours to cut short. */
void *rkv_guard_suspend(void);
void rkv_guard_resume(void *suspended);

#endif
