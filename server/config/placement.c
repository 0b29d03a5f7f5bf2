#include "server/config/placement.h"

#include <errno.h>
#include <numa.h>
#include <numaif.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "common/verbs/discovery.h"
#include "server/runtime/report.h"
#include "server/runtime/sysfs.h"

/* A set of nodes is one word here. A node past these counts as unknown. */
#define NODES_MAX 64

static uint64_t node_bit(long node)
{
    return node >= 0 && node < NODES_MAX ? (uint64_t)1 << node : 0;
}

/* A software device has no place of its own, so its interface's counts. */
static uint64_t node_of(const struct rkv_device_address *found)
{
    char interface[sizeof "/sys/class/net/" + IF_NAMESIZE];
    rkv_format(interface, sizeof interface, "/sys/class/net/%s", found->interface);
    struct rkv_sysfs_line node = rkv_sysfs_read(found->device->ibdev_path, "device/numa_node", "");
    if (!*node.text)
        node = rkv_sysfs_read(interface, "device/numa_node", "");
    if (!*node.text) /* a virtio card is one level below its PCI device */
        node = rkv_sysfs_read(interface, "device/../numa_node", "");
    return *node.text ? node_bit(strtol(node.text, NULL, 10)) : 0;
}

static bool is_served(const struct rkv_addresses *addresses, const struct rkv_device_address *found)
{
    const struct sockaddr *address = (const struct sockaddr *)&found->address;
    for (unsigned i = 0; i < addresses->count; i++) {
        const struct sockaddr *bound = (const struct sockaddr *)&addresses->list[i];
        if (bound->sa_family == address->sa_family &&
            (rkv_cm_is_wildcard(bound) ||
             strcmp(rkv_cm_name(bound).host, rkv_cm_name(address).host) == 0))
            return true;
    }
    return false;
}

/* A failure is left for the RDMA listener to report. */
static uint64_t nodes_of_adapters(const struct rkv_addresses *addresses)
{
    struct rdma_event_channel *channel;
    struct rkv_discovery *discovery = NULL;
    if (rkv_cm_open(&channel, NULL) != RKV_OK)
        return 0;
    uint64_t nodes = 0;
    if (rkv_discover(channel, &discovery, NULL) == RKV_OK)
        for (unsigned i = 0; i < discovery->count; i++)
            if (is_served(addresses, &discovery->found[i]))
                nodes |= node_of(&discovery->found[i]);
    rkv_discovery_free(discovery);
    rdma_destroy_event_channel(channel);
    return nodes;
}

/* Finds the processors of `nodes` that this process may use. Returns the nodes that have one. */
static uint64_t find_processors(uint64_t nodes, struct rkv_cpu_set *near)
{
    struct rkv_cpu_set allowed;
    uint64_t usable = 0;
    if (sched_getaffinity(0, sizeof allowed, allowed.bits))
        return 0;
    for (size_t cpu = 0; cpu < RKV_CPUS_MAX; cpu++) {
        if (!CPU_ISSET_S(cpu, sizeof allowed, allowed.bits))
            continue;
        uint64_t node = nodes & node_bit(numa_node_of_cpu((int)cpu));
        if (node)
            CPU_SET_S(cpu, sizeof *near, near->bits);
        usable |= node;
    }
    return usable;
}

/* Under both policies the kernel turns to other nodes once these are full. */
static void prefer_memory(uint64_t nodes, const char *reason)
{
    char names[3 * NODES_MAX] = "";
    size_t length = 0;
    for (int node = 0; node < NODES_MAX; node++)
        if (nodes & node_bit(node))
            length +=
                rkv_format(names + length, sizeof names - length, "%s%d", length ? "," : "", node);
    bool several = nodes & (nodes - 1);
    const unsigned long mask = nodes;
    struct rkv_error error;
    if (set_mempolicy(several ? MPOL_INTERLEAVE : MPOL_PREFERRED, &mask, NODES_MAX + 1) == 0) {
        rkv_report(RKV_INFO, "memory %s %s, near %s",
                   several ? "is spread over NUMA nodes" : "comes first from NUMA node", names,
                   reason);
        return;
    }
    rkv_fail_errno(&error, RKV_DENIED, errno, "cannot prefer the memory of NUMA node %s", names);
    rkv_report(RKV_INFO, "%s", error.text);
}

static bool has_memory_policy(void)
{
    int policy;
    return get_mempolicy(&policy, NULL, 0, NULL, 0) == 0 && policy != MPOL_DEFAULT;
}

void rkv_placement_choose(const struct rkv_config *config, const struct rkv_addresses *addresses,
                          struct rkv_placement *placement)
{
    *placement = (struct rkv_placement){0};
    RKV_ASSERT(rkv_cpus_parse(config->cpus, &placement->pinned));
    if (config->numa == RKV_NUMA_OFF || numa_max_node() < 1)
        return;
    if (has_memory_policy()) {
        rkv_report(RKV_INFO, "keeping the NUMA policy that this process was started with");
        return;
    }
    uint64_t nodes = 0;
    for (unsigned i = 0; i < placement->pinned.count && i < config->threads; i++)
        nodes |= node_bit(numa_node_of_cpu(placement->pinned.list[i]));
    if (nodes)
        prefer_memory(nodes, "the processors of --cpus");
    if (placement->pinned.count || !(nodes = nodes_of_adapters(addresses)))
        return;

    struct rkv_cpu_set near = {0};
    if (!(nodes = find_processors(nodes, &near))) {
        rkv_report(RKV_INFO, "this process may use no processor on the RDMA device's NUMA node");
        return;
    }
    prefer_memory(nodes, "the RDMA device");
    if ((uint64_t)CPU_COUNT_S(sizeof near, near.bits) >= config->threads)
        placement->near = near;
    else
        rkv_report(RKV_INFO, "workers run on any NUMA node, since the RDMA device's has fewer "
                             "processors than --threads");
}

struct pinning {
    struct rkv_cpu_set cpus;
    bool done;
};

static void pin_this_thread(void *context)
{
    struct pinning *pinning = context;
    pinning->done = sched_setaffinity(0, sizeof pinning->cpus, pinning->cpus.bits) == 0;
}

enum rkv_status rkv_placement_pin(const struct rkv_placement *placement,
                                  struct rkv_worker *const *workers, unsigned count,
                                  struct rkv_error *error)
{
    const struct rkv_cpus *pinned = &placement->pinned;
    for (unsigned i = 0; i < count; i++) {
        struct pinning pinning = {.cpus = placement->near};
        size_t cpu = pinned->count ? pinned->list[i % pinned->count] : 0;
        /* Not checked against our own mask, which leaves out isolated processors. */
        if (pinned->count)
            CPU_SET_S(cpu, sizeof pinning.cpus, pinning.cpus.bits);
        if (CPU_COUNT_S(sizeof pinning.cpus, pinning.cpus.bits))
            rkv_worker_call(workers[i], pin_this_thread, &pinning);
        if (pinned->count && !pinning.done)
            return rkv_fail(error, RKV_INVALID,
                            "--cpus has processor %zu, which is absent, offline or outside this "
                            "process's cpuset; see lscpu",
                            cpu);
    }
    return RKV_OK;
}
