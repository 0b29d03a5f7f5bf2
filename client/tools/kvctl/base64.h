#ifndef RKV_KVCTL_BASE64_H
#define RKV_KVCTL_BASE64_H

#include <stdbool.h>
#include <stdio.h>

#include "rdmakv.h"

/* The standard alphabet, padded, with no line breaks. False if a write failed. */
bool rkv_base64_write(FILE *out, struct rkv_bytes bytes);

/* Takes the URL alphabet, line breaks and missing padding too. `out` has room for `text`. */
bool rkv_base64_decode(struct rkv_bytes text, uint8_t *out, size_t *size);

#endif
