#include "tests/unit/cluster/scene.h"

struct rkv_cluster_view scene;
struct rkv_plan scene_plan;

void assert_says(const struct rkv_error *error, const char *words)
{
    if (!strstr(error->text, words))
        fail_msg("\"%s\" lacks \"%s\"", error->text, words);
}

void scene_kill(const char *address)
{
    const struct rkv_presence *presence = rkv_cluster_presence(&scene, address);
    if (presence)
        scene.presences[presence - scene.presences] = scene.presences[--scene.count];
}

struct rkv_presence *scene_start(const char *address)
{
    static uint64_t boot = UINT64_MAX;
    scene_kill(address);
    struct rkv_presence *presence = &scene.presences[scene.count++];
    *presence = (struct rkv_presence){.boot = boot--, .whole = true, .state = "serving"};
    rkv_format(presence->address, sizeof presence->address, "%s", address);
    return presence;
}

void scene_begin(const char *addresses)
{
    char copy[4096], *rest = copy;
    rkv_format(copy, sizeof copy, "%s", addresses);
    memset(&scene, 0, sizeof scene);
    for (char *address; (address = strtok_r(rest, " ", &rest));)
        scene_start(address);
}

void scene_sync(void)
{
    for (unsigned i = 0; i < scene.count; i++) {
        unsigned replica;
        struct rkv_replica_group *group =
            rkv_cluster_group_of(&scene.config, scene.presences[i].address, &replica);
        if (group)
            group->replicas[replica].boot = scene.presences[i].boot;
    }
}

static enum rkv_status store(struct rkv_cluster_config *after, struct rkv_error *error)
{
    enum rkv_status status = rkv_cluster_config_settle(&scene.config, after, error);
    if (status == RKV_OK) {
        memcpy(&scene.config, after, sizeof *after);
        scene.revision++;
    }
    return status;
}

void scene_end_move(void)
{
    static struct rkv_cluster_config after;
    after = scene.config;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        if (after.move.phase == RKV_MOVE_COPYING && after.move.slots[slot])
            after.owners[slot] = after.move.to;
    after.move.phase = RKV_MOVE_NONE;
    assert_int_equal(store(&after, NULL), RKV_OK);
}

static enum rkv_status try_order(const char *command, struct rkv_error *error)
{
    static struct rkv_admin_command words;
    enum rkv_status status = rkv_admin_command_parse(command, &words, error);
    if (status == RKV_OK)
        status = rkv_plan_make(&scene, &words, 77, &scene_plan, error);
    return status == RKV_OK && scene_plan.changes ? store(&scene_plan.config, error) : status;
}

void scene_order(const char *command)
{
    struct rkv_error error;
    if (try_order(command, &error) != RKV_OK)
        fail_msg("%s: %s", command, error.text);
}

void scene_refuse(const char *command, const char *words)
{
    struct rkv_error error;
    if (try_order(command, &error) == RKV_OK)
        fail_msg("%s was not refused", command);
    assert_says(&error, words);
}
