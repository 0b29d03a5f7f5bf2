/* A client that tests steer, line by line, through harness/client.py. It uses the public API alone.
 *
 * A request is a command and its words. Its answer is one line: "= ", fields as "name=value ", then
 * "| ", the status's number and the error's text. Bytes travel as "x" and their hex digits. */
#ifndef RKV_TESTS_PUPPET_H
#define RKV_TESTS_PUPPET_H

#include "common/base/util.h"

/* The next word of the request. A missing or bad one ends the process. */
const char *puppet_word(void);
uint64_t puppet_number(void);

/* Adds to the answer. */
void puppet_field(const char *name, uint64_t value);

/* Never NULL. */
void *puppet_allocate(size_t bytes);

/* Whether the next request, or the end of input, has arrived. */
bool puppet_interrupted(void);

/* In puppet_load.c: the commands that are too heavy for Python in an emulated guest. */
enum rkv_status puppet_fill(struct rkv_client *client);
enum rkv_status puppet_check(struct rkv_client *client);
enum rkv_status puppet_erase(struct rkv_client *client);
enum rkv_status puppet_flood(struct rkv_client *client);
enum rkv_status puppet_count(struct rkv_client *client);
enum rkv_status puppet_churn(struct rkv_client *client);
enum rkv_status puppet_dawdle(struct rkv_client *client);

#endif
