/* Short names, for the files that list commands' specs. */
#ifndef RKV_SERVER_RESP_SPEC_WORDS_H
#define RKV_SERVER_RESP_SPEC_WORDS_H

#include "server/frontend/redis/commands/commands.h"

#define R RKV_COMMAND_READS
#define W RKV_COMMAND_WRITES
#define OPEN RKV_COMMAND_OPEN
#define UNQUEUED RKV_COMMAND_UNQUEUED
#define ALONE RKV_COMMAND_ALONE
#define ENDS_MULTI RKV_COMMAND_ENDS_MULTI
#define UPLOADS RKV_COMMAND_UPLOADS
#define MS RKV_COMMAND_MS
#define ABSOLUTE RKV_COMMAND_ABSOLUTE
#define TTL_FIRST RKV_COMMAND_TTL_FIRST
#define IF_NEW RKV_COMMAND_IF_NEW
#define SUBTRACTS RKV_COMMAND_SUBTRACTS

/* Where the keys are, which of them it may create, and what it needs of them. */
#define KEYS_AT(last, step, first_made, what)                                                      \
    .first_key = 1, .last_key = (last), .key_step = (step), .first_made_key = (first_made),        \
    .need = RKV_NEED_##what
#define KEY(what) KEYS_AT(1, 1, 0, what)
#define NEW_KEY(what) KEYS_AT(1, 1, 1, what)
#define KEYS(what) KEYS_AT(-1, 1, 0, what)
#define PAIRS(what) KEYS_AT(-1, 2, 1, what)
#define FROM_TO KEYS_AT(2, 1, 2, VALUE), .need_of = rkv_need_of_copy

#endif
