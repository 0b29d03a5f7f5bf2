#include "server/config/cgroup.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/runtime/sysfs.h"

#define V1_UNLIMITED_MIN ((uint64_t)1 << 62) /* v1 writes "no limit" as almost 2^63 */

/* The word at `index`, counting from 0, after `label` in a group's file. UINT64_MAX if that is no
 * number, as for "max" and "-1". */
static uint64_t read_number(const char *group, const char *name, const char *label, unsigned index)
{
    struct rkv_sysfs_line line = rkv_sysfs_read(group, name, label);
    char *rest = line.text, *word = NULL;
    for (unsigned i = 0; i <= index; i++)
        word = strtok_r(rest, " \n", &rest);
    uint64_t number;
    return word && rkv_parse_count(word, &number) && number < V1_UNLIMITED_MIN ? number
                                                                               : UINT64_MAX;
}

static uint64_t processors_of(uint64_t quota_us, uint64_t period_us)
{
    if (quota_us == UINT64_MAX || period_us == UINT64_MAX || period_us == 0)
        return UINT64_MAX;
    return (quota_us + period_us - 1) / period_us;
}

/* A group has the files of its own version and controllers only; the rest count as no limit. */
static void read_group(const char *group, struct rkv_cgroup_limits *limits)
{
    const uint64_t memory[] = {
        read_number(group, "memory.max", "", 0),
        /* Past this the kernel stalls the process for good, since the arena never shrinks. */
        read_number(group, "memory.high", "", 0),
        read_number(group, "memory.limit_in_bytes", "", 0),
        /* This one covers the ancestors that a container cannot see. */
        read_number(group, "memory.stat", "hierarchical_memory_limit ", 0),
    };
    const uint64_t processors[] = {
        processors_of(read_number(group, "cpu.max", "", 0), read_number(group, "cpu.max", "", 1)),
        processors_of(read_number(group, "cpu.cfs_quota_us", "", 0),
                      read_number(group, "cpu.cfs_period_us", "", 0)),
    };
    for (size_t i = 0; i < RKV_COUNT(memory); i++)
        limits->memory_bytes = rkv_min(limits->memory_bytes, memory[i]);
    for (size_t i = 0; i < RKV_COUNT(processors); i++)
        limits->processors = rkv_min(limits->processors, processors[i]);
}

/* A mount shows the part of a hierarchy below `root`. Reads `group` and its ancestors there. */
static void read_ancestry(const char *mount_point, const char *root, const char *group,
                          struct rkv_cgroup_limits *limits)
{
    size_t hidden = strcmp(root, "/") == 0 ? 0 : strlen(root);
    if (strncmp(group, root, hidden) != 0 || (group[hidden] && group[hidden] != '/') ||
        strstr(group + hidden, "/../"))
        return;
    char path[PATH_MAX];
    rkv_format(path, sizeof path, "%s%s/", mount_point, group + hidden);
    for (char *end; (end = strrchr(path, '/')) && (size_t)(end - path) >= strlen(mount_point);) {
        *end = '\0';
        read_group(path, limits);
    }
}

/* mountinfo writes a space or a backslash as three octal digits, such as \040. */
static char *unescape(char *text)
{
    char *out = text;
    for (const char *in = text; *in; out++) {
        bool escaped = *in == '\\' && strspn(in + 1, "01234567") >= 3;
        *out = (char)(escaped ? (in[1] - '0') * 64 + (in[2] - '0') * 8 + (in[3] - '0') : *in);
        in += escaped ? 4 : 1;
    }
    *out = '\0';
    return text;
}

static bool lists(const char *list, const char *word)
{
    size_t length = strlen(word);
    for (const char *at = list; at; at = strchr(at, ',')) {
        at += *at == ',';
        if (strncmp(at, word, length) == 0 && strchr(",\n", at[length]))
            return true;
    }
    return false;
}

/* `controller` is one of a v1 hierarchy's, or NULL for v2. */
static void read_hierarchy(const char *controller, const char *group,
                           struct rkv_cgroup_limits *limits)
{
    FILE *mounts = fopen("/proc/self/mountinfo", "re");
    if (!mounts)
        return;
    char *line = NULL;
    /* ID PARENT DEVICE ROOT MOUNT-POINT OPTIONS [TAG...] - TYPE SOURCE OPTIONS */
    for (size_t capacity = 0; getline(&line, &capacity, mounts) > 0;) {
        if (!strstr(line, controller ? " - cgroup " : " - cgroup2 ") ||
            (controller && !lists(strrchr(line, ' ') + 1, controller)))
            continue;
        char *rest = line, *fields[5];
        for (size_t i = 0; i < RKV_COUNT(fields); i++)
            fields[i] = strsep(&rest, " ");
        if (fields[4])
            read_ancestry(unescape(fields[4]), unescape(fields[3]), group, limits);
    }
    free(line);
    (void)fclose(mounts); /* it was only read */
}

struct rkv_cgroup_limits rkv_cgroup_limits(void)
{
    struct rkv_cgroup_limits limits = {UINT64_MAX, UINT64_MAX};
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups)
        return limits;
    char *line = NULL;
    /* ID:CONTROLLERS:GROUP, with no controllers for v2 */
    for (size_t capacity = 0; getline(&line, &capacity, groups) > 0;) {
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':');
        char *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group)
            continue;
        *group++ = '\0';
        if (!*controllers)
            read_hierarchy(NULL, group, &limits);
        else if (lists(controllers, "memory"))
            read_hierarchy("memory", group, &limits);
        else if (lists(controllers, "cpu"))
            read_hierarchy("cpu", group, &limits);
    }
    free(line);
    (void)fclose(groups); /* it was only read */
    return limits;
}
