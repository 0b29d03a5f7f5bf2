/* What the kernel, the libraries and this process's limits allow. */
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <ifaddrs.h>
#include <linux/capability.h>
#include <linux/io_uring.h>
#include <stdarg.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/tools/kvctl/doctor/doctor.h"
#include "common/base/text.h"
#include "common/base/util.h"

/* The doctor's own READs, at both ends. */
#define LOCKED_BYTES_MIN (2 * (uint64_t)RKV_DOCTOR_LARGE_BYTES)
#define PATH_BYTES 256

struct rkv_file_line rkv_doctor_file(const char *format, ...)
{
    struct rkv_file_line line = {""};
    char path[PATH_BYTES];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path, sizeof path, format, arguments);
    va_end(arguments);
    FILE *file = length > 0 ? fopen(path, "re") : NULL;
    if (!file)
        return line;
    if (!fgets(line.text, sizeof line.text, file))
        line.text[0] = '\0';
    line.text[strcspn(line.text, "\n")] = '\0';
    (void)fclose(file); /* it was only read */
    return line;
}

/* By what they provide, since they may be built into the kernel. */
static bool check_modules(struct rkv_doctor *doctor)
{
    bool verbs = access("/sys/class/infiniband_verbs", F_OK) == 0;
    bool manager = access("/sys/class/misc/rdma_cm", F_OK) == 0;
    if (verbs && manager) {
        rkv_doctor_say(doctor, RKV_PASSED, "module", "ib_uverbs and rdma_ucm are loaded");
        return true;
    }
    rkv_doctor_say(doctor, RKV_FAILED, "module", "%s not loaded",
                   verbs     ? "rdma_ucm is"
                   : manager ? "ib_uverbs is"
                             : "ib_uverbs and rdma_ucm are");
    rkv_doctor_prescribe(doctor, RKV_FIX_MODULE, "");
    return false;
}

static void report_no_device(struct rkv_doctor *doctor)
{
    rkv_doctor_say(doctor, RKV_FAILED, "device", "the kernel shows no RDMA device");
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        all = NULL;
    const struct ifaddrs *each = all;
    while (each && (!each->ifa_addr || each->ifa_addr->sa_family != AF_INET ||
                    each->ifa_flags & IFF_LOOPBACK))
        each = each->ifa_next;
    rkv_doctor_prescribe(doctor, RKV_FIX_DEVICE, each ? each->ifa_name : "INTERFACE");
    if (all)
        freeifaddrs(all);
}

struct node {
    char path[PATH_BYTES];
    int code; /* why it cannot be opened, or 0 */
};

static struct node try_node(const char *name)
{
    struct node node;
    rkv_format(node.path, sizeof node.path, "/dev/infiniband/%s", name);
    int fd = open(node.path, O_RDWR | O_CLOEXEC);
    node.code = fd < 0 ? errno : 0;
    if (fd >= 0)
        close(fd);
    return node;
}

static void report_node(struct rkv_doctor *doctor, enum rkv_verdict verdict, const char *owner,
                        const struct node *node)
{
    struct rkv_error error;
    rkv_fail_errno(&error, RKV_IO, node->code, "%s: cannot open %s", owner, node->path);
    rkv_doctor_say(doctor, verdict, "device", "%s", error.text);
    rkv_doctor_prescribe(doctor, node->code == ENOENT ? RKV_FIX_NODE : RKV_FIX_PERMISSION,
                         node->path);
}

static bool is_efa(const char *folder)
{
    return strcmp(rkv_doctor_file("%s/device/uevent", folder).text, "DRIVER=efa") == 0;
}

/* A container is often given only some of the host's devices, so one that opens is enough. */
static bool check_devices(struct rkv_doctor *doctor, const glob_t *folders)
{
    bool any = false;
    for (size_t i = 0; i < folders->gl_pathc; i++)
        any |= !is_efa(folders->gl_pathv[i]) && try_node(basename(folders->gl_pathv[i])).code == 0;
    for (size_t i = 0; i < folders->gl_pathc; i++) {
        struct node node = try_node(basename(folders->gl_pathv[i]));
        struct rkv_file_line name = rkv_doctor_file("%s/ibdev", folders->gl_pathv[i]);
        if (is_efa(folders->gl_pathv[i]))
            rkv_doctor_say(doctor, any ? RKV_WARNED : RKV_FAILED, "device",
                           "%s is an AWS Elastic Fabric Adapter (EFA), which is not supported: it "
                           "has no reliable-connected queue pairs; use tcp:// between instances, "
                           "and local:// within one",
                           name.text);
        else if (node.code)
            report_node(doctor, any ? RKV_WARNED : RKV_FAILED, name.text, &node);
        else
            rkv_doctor_say(doctor, RKV_PASSED, "device", "%s, at %s", name.text, node.path);
    }
    return any;
}

static bool check_providers(struct rkv_doctor *doctor, const glob_t *folders)
{
    int count = 0;
    struct ibv_device **devices = ibv_get_device_list(&count);
    for (size_t i = 0; i < folders->gl_pathc; i++) {
        if (try_node(basename(folders->gl_pathv[i])).code)
            continue;
        struct rkv_file_line name = rkv_doctor_file("%s/ibdev", folders->gl_pathv[i]);
        bool driven = false;
        for (int j = 0; devices && j < count; j++)
            driven |= strcmp(ibv_get_device_name(devices[j]), name.text) == 0;
        if (driven) {
            rkv_doctor_say(doctor, RKV_PASSED, "provider", "libibverbs drives %s", name.text);
            continue;
        }
        rkv_doctor_say(doctor, count > 0 ? RKV_WARNED : RKV_FAILED, "provider",
                       "libibverbs has no provider for %s", name.text);
        rkv_doctor_prescribe(doctor, RKV_FIX_PROVIDER, "");
    }
    if (devices)
        ibv_free_device_list(devices);
    return count > 0;
}

static void discover(struct rkv_doctor *doctor)
{
    struct node manager = try_node("rdma_cm");
    struct rkv_error error;
    if (manager.code)
        report_node(doctor, RKV_FAILED, "the connection manager", &manager);
    else if (rkv_cm_open(&doctor->events, &error) != RKV_OK ||
             rkv_discover(doctor->events, &doctor->discovery, &error) != RKV_OK)
        rkv_doctor_say(doctor, RKV_FAILED, "device", "%s", error.text);
}

void rkv_doctor_check_stack(struct rkv_doctor *doctor)
{
    bool loaded = check_modules(doctor);
    glob_t folders = {0};
    bool opens = false;
    if (glob("/sys/class/infiniband_verbs/uverbs*", 0, NULL, &folders) == 0)
        opens = check_devices(doctor, &folders);
    else
        report_no_device(doctor);
    if (!opens)
        rkv_doctor_say(doctor, RKV_SKIPPED, "provider", "it needs a device");
    else if (check_providers(doctor, &folders) && loaded)
        discover(doctor);
    globfree(&folders);
}

static bool may_lock_freely(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    /* Within a user namespace, the capability does not count. */
    return syscall(SYS_capget, &header, sets) == 0 && sets[0].effective & 1U << CAP_IPC_LOCK &&
           strstr(rkv_doctor_file("/proc/self/uid_map").text, "4294967295");
}

bool rkv_doctor_check_memlock(struct rkv_doctor *doctor)
{
    struct rlimit limit;
    RKV_ASSERT(getrlimit(RLIMIT_MEMLOCK, &limit) == 0);
    if (limit.rlim_cur == RLIM_INFINITY || may_lock_freely()) {
        rkv_doctor_say(doctor, RKV_PASSED, "memlock", "%s",
                       limit.rlim_cur == RLIM_INFINITY ? "unlimited" : "lifted by CAP_IPC_LOCK");
        return true;
    }
    bool enough = limit.rlim_cur >= LOCKED_BYTES_MIN;
    rkv_doctor_say(doctor, enough ? RKV_WARNED : RKV_FAILED, "memlock",
                   "the limit is %s; a connection needs about 1 MiB, the READs below %s, and a "
                   "server its --memory for each device",
                   rkv_size_text(limit.rlim_cur).text, rkv_size_text(LOCKED_BYTES_MIN).text);
    rkv_doctor_prescribe(doctor, RKV_FIX_MEMLOCK, "");
    return enough;
}

void rkv_doctor_check_io_uring(struct rkv_doctor *doctor)
{
    struct io_uring_params parameters = {0};
    long fd = syscall(SYS_io_uring_setup, 1, &parameters);
    if (fd >= 0) {
        close((int)fd);
        rkv_doctor_say(doctor, RKV_PASSED, "io_uring", "allowed");
        return;
    }
    int code = errno;
    struct rkv_error error;
    rkv_fail_errno(&error, RKV_IO, code, "a server here would use epoll instead");
    rkv_doctor_say(doctor, RKV_WARNED, "io_uring", "%s", error.text);
    /* Before Linux 5.12, rings count as locked memory. */
    rkv_doctor_prescribe(doctor, code == ENOMEM ? RKV_FIX_MEMLOCK : RKV_FIX_IO_URING, "");
}
