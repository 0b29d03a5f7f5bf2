/* Finding a command's spec by its name. */
#ifndef RKV_SERVER_RESP_SPECS_H
#define RKV_SERVER_RESP_SPECS_H

#include "server/frontend/redis/command.h"

/* Before any other call. The list ends with an empty name, as do the lists of subcommands. */
void rkv_specs_add(const struct rkv_command_spec *specs);

/* Commands are numbered from 0, and each has the meter's row of its number. */
size_t rkv_specs_count(void);
const struct rkv_command_spec *rkv_spec_at(size_t number);

/* These give NULL for a name that they do not know. */
const struct rkv_command_spec *rkv_spec_find(struct rkv_bytes name);
const struct rkv_command_spec *rkv_spec_find_numbered(struct rkv_bytes name, unsigned *number);
const struct rkv_command_spec *rkv_spec_find_within(const struct rkv_command_spec *spec,
                                                    struct rkv_bytes name);

#endif
