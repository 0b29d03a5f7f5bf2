/* A put's value, taken in piece by piece: a long one straight into its chunks. RKV_BUSY means try
 * again in a millisecond. */
#ifndef RKV_SERVER_UPLOAD_H
#define RKV_SERVER_UPLOAD_H

#include "server/engine/request.h"

enum rkv_status rkv_upload_begin(struct rkv_request *request, uint64_t value_bytes);

/* Takes what it can from the front of *piece, which must not run past the value's length. */
enum rkv_status rkv_upload_add(struct rkv_request *request, struct rkv_bytes *piece);

/* In place of that, for a long value: adds a chunk to its pin, for the caller to fill and seal. */
enum rkv_status rkv_upload_add_chunk(struct rkv_request *request);

/* Before the first step of a write that must wait for its turn: starts putting its long value on
 * the disk. Returns whether it did, and then notify() comes before it may be stepped or finished.
 */
bool rkv_upload_store_ahead(struct rkv_request *request);

/* ---- For the engine's own files */

/* The most that the long values on their way into the key's namespace may take together. */
uint64_t rkv_upload_room_bytes(const struct rkv_engine *engine, struct rkv_bytes key);

/* Gives the request a pin with no chunks yet. */
enum rkv_status rkv_upload_create_pin(struct rkv_request *request, uint64_t value_bytes);

/* With a disk, puts a long value there. It is done when request->status says how that went. */
enum rkv_step rkv_upload_write_blob(struct rkv_request *request);

#endif
