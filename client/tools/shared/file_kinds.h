/* Files that are given in place of lines of text, known by their first bytes. */
#ifndef RKV_TOOLS_FILE_KINDS_H
#define RKV_TOOLS_FILE_KINDS_H

#include "rdmakv.h"

/* What the file is and what to do about it, or NULL if it may be text. */
const char *rkv_foreign_file(struct rkv_bytes first_line);

#endif
