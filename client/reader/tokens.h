/* A bounded cache of where values lie, by key hash. It keeps the keys that are read most often. A
 * token is only a hint: the lookup checks whatever it leads to. */
#ifndef RKV_CLIENT_TOKENS_H
#define RKV_CLIENT_TOKENS_H

#include "common/format/layout.h"

struct rkv_tokens;

/* Holds `keys`, rounded up to a multiple of 16, at about 40 bytes each. NULL without memory. */
struct rkv_tokens *rkv_tokens_open(uint32_t keys);

/* Accepts NULL. */
void rkv_tokens_close(struct rkv_tokens *tokens);

/* Counts a use of the key, whether or not it has a token. */
bool rkv_tokens_find(struct rkv_tokens *tokens, uint64_t hash, struct rkv_entry *token);

void rkv_tokens_keep(struct rkv_tokens *tokens, uint64_t hash, struct rkv_entry token);

void rkv_tokens_drop(struct rkv_tokens *tokens, uint64_t hash);

#endif
