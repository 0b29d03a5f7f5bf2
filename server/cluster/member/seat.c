/* Whether this server's directory may fill the seat that the charter gives its address. */
#include <stdlib.h>

#include "server/cluster/member/state.h"

/* The papers are written again when the clock's skew has changed by this much. */
#define SKEW_STEP_MS 250

static bool write_papers(struct rkv_member *member, struct rkv_papers papers)
{
    if (rkv_papers_write(member->config->data_dir, papers, &member->trouble) != RKV_OK)
        return false;
    member->papers = papers;
    return true;
}

/* Before etcd hears of this run, so that the next can prove that it has the same directory. */
static bool record_boot(struct rkv_member *member, const struct rkv_seat *seat)
{
    struct rkv_papers papers = member->papers;
    rkv_papers_add(&papers, member->boot, seat ? seat->boot : 0);
    return write_papers(member, papers);
}

/* It has no keys, but its version may be from elsewhere, and must not pass for one of ours. */
static bool join(struct rkv_member *member)
{
    static const struct rkv_change blank[] = {{.kind = RKV_CHANGE_FLUSH, .keeps_version = true},
                                              {.kind = RKV_CHANGE_MARK, .keeps_version = true}};
    struct rkv_positions positions = rkv_disk_positions(member->disk);
    if (positions.version) {
        struct rkv_error error;
        uint64_t end;
        if (rkv_engine_apply(member->engine, blank, RKV_COUNT(blank), &end, &error) > RKV_OK)
            member->trouble = error;
        rkv_disk_signal(member->disk);
    }
    if (positions.version || positions.committed < positions.appended) {
        rkv_look_again_by(member, *member->trouble.text ? UINT64_MAX : 0);
        return false;
    }
    struct rkv_papers papers = member->papers;
    papers.cluster = member->reading.charter.cluster;
    return write_papers(member, papers);
}

static void keep_skew(struct rkv_member *member)
{
    struct rkv_papers papers = member->papers;
    papers.skew_ms =
        (int64_t)rkv_server_ms() - (int64_t)(rkv_clock_ns(CLOCK_REALTIME) / RKV_NS_PER_MS);
    if (llabs(papers.skew_ms - member->papers.skew_ms) >= SKEW_STEP_MS)
        write_papers(member, papers);
}

void rkv_find_seat(struct rkv_member *member)
{
    struct rkv_charter *charter = member->reading.revision ? &member->reading.charter : NULL;
    struct rkv_crew *crew =
        charter ? rkv_charter_crew_of(charter, member->address, &member->seat) : NULL;
    bool belongs = charter && charter->cluster == member->papers.cluster;
    member->crew = NULL;
    member->stranger = !belongs && member->has_keys;
    if (!member->boot_recorded)
        member->boot_recorded = record_boot(member, crew ? &crew->seats[member->seat] : NULL);
    if (member->stranger)
        rkv_fail(&member->trouble, RKV_INVALID,
                 "%s, so this server takes no part and leaves them as they are",
                 member->papers.cluster ? "its directory has the keys of a cluster that etcd does "
                                          "not hold under this --cluster-name"
                                        : "its directory has keys from outside any cluster");
    if (!crew || member->stranger || !member->boot_recorded || (!belongs && !join(member)))
        return;
    member->has_keys = true;
    member->crew = crew;
    keep_skew(member);
}
