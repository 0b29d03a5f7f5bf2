#include "server/runtime/sysfs.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "common/base/text.h"

struct rkv_sysfs_line rkv_sysfs_read(const char *folder, const char *name, const char *label)
{
    char path[PATH_MAX];
    struct rkv_sysfs_line line, rest = {""};
    rkv_format(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return rest;
    while (!*rest.text && fgets(line.text, sizeof line.text, file))
        if (strncmp(line.text, label, strlen(label)) == 0)
            rkv_format(rest.text, sizeof rest.text, "%s", line.text + strlen(label));
    (void)fclose(file); /* it was only read */
    return rest;
}
