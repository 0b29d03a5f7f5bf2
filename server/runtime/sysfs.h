/* Reads the kernel's small text files, in /sys and /proc. */
#ifndef RKV_SERVER_RUNTIME_SYSFS_H
#define RKV_SERVER_RUNTIME_SYSFS_H

struct rkv_sysfs_line {
    char text[128];
};

/* The rest of the first line that begins with `label`; "" gives the file's first line. Empty if
 * there is no such line or file. */
struct rkv_sysfs_line rkv_sysfs_read(const char *folder, const char *name, const char *label);

#endif
