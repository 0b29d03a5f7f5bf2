/* Words that a person hardly meant as data: options, remarks, and what a word processor made of
 * them. Each is still a key or a value when it is quoted, and is quoted when it is printed. */
#ifndef RKV_TOOLS_MISREAD_H
#define RKV_TOOLS_MISREAD_H

#include <stdbool.h>

#include "rdmakv.h"

/* "-h", "-ttl", "--ttl" or "--", but not "-5" or "- item". */
bool rkv_looks_like_option(struct rkv_bytes word);

/* An en dash, a minus sign or the like comes first. */
bool rkv_begins_with_typeset_dash(struct rkv_bytes word);

bool rkv_begins_with_typeset_quote(struct rkv_bytes word);

/* "#old", "//", ";" or ">", which begin a remark or end a command in other languages. */
bool rkv_looks_like_remark(struct rkv_bytes word);

/* The name of a character in it that looks like the end of a word, but is none. Else NULL. */
const char *rkv_false_blank(struct rkv_bytes word);

#endif
