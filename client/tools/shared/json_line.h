/* One line of a JSON Lines file. */
#ifndef RKV_TOOLS_JSON_LINE_H
#define RKV_TOOLS_JSON_LINE_H

#include <jansson.h>

#include "client/tools/shared/words.h"

/* An object for json_decref(). Or NULL, with the cause and its likely fix. */
json_t *rkv_json_line_parse(struct rkv_word line, struct rkv_error *error);

#endif
