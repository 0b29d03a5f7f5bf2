#include "server/frontend/redis/specs.h"

#include "server/frontend/meter.h"

#define PLACE_BITS 10
#define PLACES (1U << PLACE_BITS)

static const struct rkv_command_spec *all[RKV_METER_COMMANDS_MAX];
static size_t all_count;

/* A hash table of the commands' numbers, plus one. */
static uint8_t places[PLACES];
_Static_assert(RKV_METER_COMMANDS_MAX < UINT8_MAX, "a place holds any number");

/* Of a name in lower case, filled up with zeros: its own place, or the empty one that it gets. */
static uint8_t *place_of(const char *name)
{
    uint64_t start;
    memcpy(&start, name, sizeof start);
    for (uint64_t at = start * 0x9e3779b97f4a7c15 >> (64 - PLACE_BITS);; at++) {
        uint8_t *place = &places[at % PLACES];
        if (!*place || memcmp(all[*place - 1]->name, name, RKV_COMMAND_NAME_BYTES) == 0)
            return place;
    }
}

void rkv_specs_add(const struct rkv_command_spec *specs)
{
    for (; specs->name[0]; specs++) {
        uint8_t *place = place_of(specs->name);
        RKV_ASSERT(!*place && all_count < RKV_METER_COMMANDS_MAX);
        all[all_count++] = specs;
        *place = (uint8_t)all_count;
    }
}

size_t rkv_specs_count(void)
{
    return all_count;
}

const struct rkv_command_spec *rkv_spec_at(size_t number)
{
    return all[number];
}

const struct rkv_command_spec *rkv_spec_find_numbered(struct rkv_bytes name, unsigned *number)
{
    char lower[RKV_COMMAND_NAME_BYTES] = "";
    const char *letters = name.data;
    if (name.size >= sizeof lower)
        return NULL;
    for (size_t i = 0; i < name.size; i++) {
        if (!letters[i])
            return NULL;
        lower[i] = (char)(letters[i] >= 'A' && letters[i] <= 'Z' ? letters[i] | 0x20 : letters[i]);
    }
    unsigned place = *place_of(lower);
    *number = place - 1;
    return place ? all[place - 1] : NULL;
}

const struct rkv_command_spec *rkv_spec_find(struct rkv_bytes name)
{
    unsigned number;
    return rkv_spec_find_numbered(name, &number);
}

const struct rkv_command_spec *rkv_spec_find_within(const struct rkv_command_spec *spec,
                                                    struct rkv_bytes name)
{
    size_t start = strlen(spec->name) + 1;
    for (const struct rkv_command_spec *within = spec->subcommands; within->name[0]; within++)
        if (rkv_word_is(name, within->name + start))
            return within;
    return NULL;
}
