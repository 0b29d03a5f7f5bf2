/* What a transaction's decide() can do to a hash. Any failure is described in request.error, and
 * decide() must then return it. */
#ifndef RKV_SERVER_ENGINE_HASH_H
#define RKV_SERVER_ENGINE_HASH_H

#include "common/format/hash.h"
#include "server/engine/transaction.h"

/* For rkv_hash_open(). It lasts until the value is changed. */
struct rkv_hash_source rkv_value_source(const struct rkv_value *value);

/* Whether a put's value, which a client has packed, is a hash that a key may store. */
enum rkv_status rkv_request_check_hash(struct rkv_request *request);

struct rkv_hash_editor {
    struct rkv_transaction *transaction;
    struct rkv_transaction_key *key;
    struct rkv_hash hash; /* as it is now, for reading */
    size_t edits_left;
    bool changed;
};

/* For about `edits` changes of a key that holds a hash, or does not exist. An edit may pack the
 * hash anew, and so write the key even if it changes no field. */
enum rkv_status rkv_hash_edit_begin(struct rkv_hash_editor *editor,
                                    struct rkv_transaction *transaction,
                                    struct rkv_transaction_key *key, size_t edits);

/* The caller has checked the name. Each adds 1 to its count if the field was new, or was there. */
enum rkv_status rkv_hash_set(struct rkv_hash_editor *editor, struct rkv_field field,
                             int64_t *added);
enum rkv_status rkv_hash_remove(struct rkv_hash_editor *editor, struct rkv_bytes name,
                                int64_t *removed);

/* Only now is the key's value a hash again. With no field left, the key is deleted. */
enum rkv_status rkv_hash_edit_end(struct rkv_hash_editor *editor);

#endif
