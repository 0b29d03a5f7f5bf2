/* What goes wrong, and what an operator does. */
#ifndef RKV_TESTS_SIMULATOR_FAULTS_H
#define RKV_TESTS_SIMULATOR_FAULTS_H

#include "tests/unit/simulator/world.h"

/* Chooses which kinds of fault this world has, since some hide others. */
void faults_begin(void);

/* Starts one, which ends by itself. False if the one that it chose could not be done just now. */
bool faults_inject(void);

/* Waits until the last has ended. */
void faults_await_end(void);

/* Prints how many of each kind there were, in all worlds so far. */
void faults_report(void);

/* Stops every thread of the server. */
void freeze(struct server *server, uint64_t ns);

/* An operator's command, with the server if it takes one. Returns whether it made an edit. */
bool order(enum rkv_admin_action action, const struct server *server, uint32_t shard);

#endif
