/* Whatever a server sends or maps, the client gives an error and no wrong byte. */
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "common/base/util.h"
#include "tests/integration/client/fixture.h"
#include "tests/integration/client/mock.h"

static struct rkv_mock mock;
static struct rkv_client *client;
static int warnings;

static void count_warning(void *context, const char *message)
{
    (void)context;
    warnings += strstr(message, "no RDMA: the server does not serve it") != NULL;
}

static enum rkv_status meet(const char *scheme, void (*script)(int, const void *),
                            const void *context)
{
    struct rkv_options options = {
        .size = sizeof options, .timeout_ms = PATIENCE_MS, .warn = count_warning};
    rkv_mock_start(&mock, scheme, script, context);
    client = NULL;
    return rkv_connect(mock.url, &options, &client);
}

static void part(void)
{
    rkv_close(client);
    rkv_mock_stop(&mock);
}

static void greet_with(int fd, const void *welcome)
{
    rkv_mock_greet(fd, *(const struct rkv_welcome *)welcome, NULL, 0);
}

static void greet(int fd)
{
    rkv_mock_greet(fd, rkv_mock_welcome(), NULL, 0);
}

TEST(a_bad_greeting_is_refused)
{
    struct rkv_welcome cases[12];
    for (size_t i = 0; i < RKV_COUNT(cases); i++)
        cases[i] = rkv_mock_welcome();
    cases[1].version++;
    cases[2].magic++;
    cases[3].welcome_bytes = 8;
    cases[4].socket_path_bytes = 1;
    cases[5].clock_ms = UINT64_MAX;
    cases[6].geometry.slice_count = 2;
    cases[7].geometry.slice_shift = 64;
    cases[8].geometry.depth_max = 18;
    cases[9].geometry.depth_min = 1;
    cases[10].geometry.directory = UINT64_MAX - 7;
    cases[11].geometry.arena_bytes = 0;
    for (size_t i = 0; i < RKV_COUNT(cases); i++) {
        EXPECT(i == 0   ? RKV_OK
               : i == 1 ? RKV_UNSUPPORTED
                        : RKV_PROTOCOL,
               meet("tcp", greet_with, &cases[i]));
        part();
    }
}

struct claim {
    const char *map;
    uint16_t map_bytes, shard;
};

static void greet_as_shard(int fd, const void *context)
{
    const struct claim *claim = context;
    struct {
        struct rkv_welcome welcome;
        char map[16];
    } greeting = {rkv_mock_welcome(), ""};
    greeting.welcome.map_bytes = claim->map_bytes;
    greeting.welcome.shard = claim->shard;
    memcpy(greeting.map, claim->map, strlen(claim->map));
    struct rkv_frame_header header = {
        .type = RKV_FRAME_HELLO, .id = rkv_mock_receive(fd).id, .size = sizeof greeting};
    rkv_mock_send(fd, header, &greeting, sizeof greeting);
}

TEST(a_malformed_map_of_shards_is_refused)
{
    /* Each has one shard, so that the client has no other to dial. */
    static const struct claim cases[] = {
        {"a:1", 3, 0},  {"a:1", 3, 1},    {"a:1", 4, 0},
        {"a:1", 17, 0}, {"\033:1", 3, 0}, {"a:1 slots 0-9", 13, 0},
    };
    for (size_t i = 0; i < RKV_COUNT(cases); i++) {
        EXPECT(i == 0 ? RKV_OK : RKV_PROTOCOL, meet("tcp", greet_as_shard, &cases[i]));
        part();
    }
}

static void speak_http(int fd, const void *context)
{
    (void)context;
    (void)send(fd, "HTTP/1.1 400 Bad Request\r\n\r\n", 28, MSG_NOSIGNAL);
}

static void say_goodbye(int fd, const void *context)
{
    (void)context;
    rkv_mock_send(fd, (struct rkv_frame_header){.type = RKV_FRAME_GOODBYE, .status = RKV_BUSY},
                  "full\033[2J", 8);
}

TEST(a_stranger_or_a_refusal_is_reported_in_safe_words)
{
    EXPECT(RKV_PROTOCOL, meet("tcp", speak_http, NULL));
    part();
    EXPECT_ERROR(RKV_BUSY, "full?[2J", meet("tcp", say_goodbye, NULL));
    part();
}

static void refuse_with_a_new_status(int fd, const void *context)
{
    (void)context;
    struct rkv_frame_header header = {
        .type = RKV_FRAME_HELLO, .status = 200, .id = rkv_mock_receive(fd).id};
    rkv_mock_send(fd, header, "upgrade\033[2J", 11);
}

TEST(a_refusal_with_an_unknown_status_keeps_its_message)
{
    EXPECT_ERROR(RKV_PROTOCOL, "status 200 in a frame of type 1: upgrade?[2J",
                 meet("tcp", refuse_with_a_new_status, NULL));
    part();
}

/* Up to two frames in answer to any request. An id here is added to the request's. */
struct answer {
    const char *name;
    struct rkv_frame_header first;
    size_t first_bytes;
    struct rkv_frame_header second;
    size_t second_bytes;
};

static void answer(int fd, const void *context)
{
    const struct answer *given = context;
    struct answer frames = *given;
    greet(fd);
    uint32_t id = rkv_mock_receive(fd).id;
    frames.first.id += id;
    frames.second.id += id;
    rkv_mock_send(fd, frames.first, "0123456789", frames.first_bytes);
    if (frames.second.type)
        rkv_mock_send(fd, frames.second, "abcdefghij", frames.second_bytes);
}

#define GOT(...)                                                                                   \
    {                                                                                              \
        .type = RKV_FRAME_GET, .version = 1, __VA_ARGS__                                           \
    }
#define PIECE(...)                                                                                 \
    {                                                                                              \
        .type = RKV_FRAME_PIECE, __VA_ARGS__                                                       \
    }

TEST(a_bad_reply_to_a_get_is_a_protocol_error)
{
    static const struct answer cases[] = {
        {"right", GOT(.size = 4, .flags = RKV_FRAME_MORE), 2, PIECE(.id = 0), 2},
        {"another slot", GOT(.size = 4, .id = 1), 4, {0}, 0},
        {"another request in the slot", GOT(.size = 4, .id = 1 << 20), 4, {0}, 0},
        {"another type", {.type = RKV_FRAME_PUT, .version = 1}, 0, {0}, 0},
        {"an unknown type", {.type = 200}, 0, {0}, 0},
        {"an unknown status", GOT(.status = 200), 0, {0}, 0},
        {"a write's status", GOT(.status = RKV_CONDITION_FAILED), 0, {0}, 0},
        {"unchanged, unasked", GOT(.status = RKV_UNCHANGED), 0, {0}, 0},
        {"no version", {.type = RKV_FRAME_GET, .size = 4}, 4, {0}, 0},
        {"too little", GOT(.size = 4), 3, {0}, 0},
        {"too much", GOT(.size = 4), 5, {0}, 0},
        {"a huge value", GOT(.size = (1ULL << 32) + 4), 4, {0}, 0},
        {"a negative TTL", GOT(.size = 4, .number = -1), 4, {0}, 0},
        {"a huge frame", GOT(.bytes = 1U << 31), 0, {0}, 0},
        {"a tiny frame", GOT(.bytes = 1), 0, {0}, 0},
        {"a key past the frame", GOT(.key_bytes = 9), 4, {0}, 0},
        {"a piece first", PIECE(.id = 0), 4, {0}, 0},
        {"a long piece", GOT(.size = 4, .flags = RKV_FRAME_MORE), 2, PIECE(.id = 0), 3},
        {"a short piece", GOT(.size = 4, .flags = RKV_FRAME_MORE), 2, PIECE(.id = 0), 1},
        {"an empty piece", GOT(.size = 4, .flags = RKV_FRAME_MORE), 2,
         PIECE(.flags = RKV_FRAME_MORE), 0},
        {"a failure that goes on", GOT(.size = 4, .flags = RKV_FRAME_MORE), 2,
         PIECE(.status = RKV_CORRUPT, .flags = RKV_FRAME_MORE), 1},
        {"a miss midway", GOT(.size = 4, .flags = RKV_FRAME_MORE), 2,
         PIECE(.status = RKV_NOT_FOUND), 0},
        {"an unknown status midway", GOT(.size = 4, .flags = RKV_FRAME_MORE), 2,
         PIECE(.status = 200), 2},
        {"a second start", GOT(.size = 4, .flags = RKV_FRAME_MORE), 2, GOT(.size = 2), 2},
        {"a miss in pieces", GOT(.status = RKV_NOT_FOUND, .flags = RKV_FRAME_MORE), 1, {0}, 0},
    };
    for (size_t i = 0; i < RKV_COUNT(cases); i++) {
        char memory[] = "....!";
        struct rkv_op get =
            OP(GET, text("k"), .buffers = &(struct rkv_buffer){memory, 4}, .buffer_count = 1);
        EXPECT(RKV_OK, meet("tcp", answer, &cases[i]));
        enum rkv_status status = rkv_run(client, &get, 1);
        if (status != (i == 0 ? RKV_OK : RKV_PROTOCOL))
            fail_msg("%s: %s", cases[i].name, rkv_status_text(status));
        assert_string_equal(i == 0 ? memory : memory + 4, i == 0 ? "01ab!" : "!");
        part();
    }
}

/* Answers the next request, a GET, with two bytes of four and then RKV_CORRUPT. */
static void fail_midway(int fd)
{
    uint32_t id = rkv_mock_receive(fd).id;
    rkv_mock_send(fd, (struct rkv_frame_header)GOT(.id = id, .size = 4, .flags = RKV_FRAME_MORE),
                  "01", 2);
    rkv_mock_send(fd, (struct rkv_frame_header)PIECE(.id = id, .status = RKV_CORRUPT),
                  "bad checksum", 12);
}

static void fail_twice_then_answer(int fd, const void *context)
{
    (void)context;
    greet(fd);
    fail_midway(fd);
    fail_midway(fd);
    struct rkv_frame_header reply = GOT(.id = rkv_mock_receive(fd).id, .size = 4);
    rkv_mock_send(fd, reply, "good", 4);
}

TEST(a_reply_that_fails_midway_ends_its_call_and_keeps_the_connection)
{
    char memory[] = "....!";
    struct rkv_op get =
        OP(GET, text("k"), .buffers = &(struct rkv_buffer){memory, 4}, .buffer_count = 1);
    struct rkv_bytes value = {0};
    EXPECT(RKV_OK, meet("tcp", fail_twice_then_answer, NULL));
    EXPECT_ERROR(RKV_CORRUPT, "bad checksum", rkv_run(client, &get, 1));
    assert_string_equal(memory + 2, "..!");
    EXPECT_ERROR(RKV_CORRUPT, "bad checksum", rkv_get(client, text("k"), &value));
    assert_null(value.data);
    EXPECT(RKV_OK, rkv_get(client, text("k"), &value));
    assert_true(same(value, text("good")));
    assert_int_equal(mock.connections, 1);
    part();
}

TEST(a_bad_reply_to_a_write_leaves_it_in_doubt)
{
    static const struct answer wrong = {
        "", {.type = RKV_FRAME_PUT, .status = RKV_UNCHANGED}, 0, {0}, 0};
    EXPECT(RKV_OK, meet("tcp", answer, &wrong));
    EXPECT_ERROR(RKV_OUTCOME_UNKNOWN, "status", rkv_put(client, text("k"), text("v")));
    assert_int_equal(mock.connections, 1);
    part();
}

static void send_page(int fd, const void *context)
{
    const struct rkv_bytes *page = context;
    greet(fd);
    struct rkv_frame_header reply = {
        .type = RKV_FRAME_SCAN, .id = rkv_mock_receive(fd).id, .size = page->size};
    rkv_mock_send(fd, reply, page->data, page->size);
}

TEST(a_malformed_page_of_keys_is_refused)
{
    const struct rkv_scan_item items[] = {{1, 0, 1, 1, 1, 0},
                                          {1, 0, 2, 1, 1, 0},
                                          {1, 0, 2, 0, 1, 0},
                                          {1, 0, UINT32_MAX, 2, 1, 0},
                                          {1, 0, 0, 1, 1, 0}};
    uint8_t bytes[RKV_COUNT(items)][2 + sizeof *items + 2] = {0};
    struct rkv_bytes pages[3 + RKV_COUNT(items)] = {
        [RKV_COUNT(items)] = {"", 0}, {"\0", 1}, {"\2\0c", 3}};
    for (size_t i = 0; i < RKV_COUNT(items); i++) {
        memcpy(bytes[i] + 2, &items[i], sizeof *items);
        pages[i] = (struct rkv_bytes){bytes[i], sizeof bytes[i]};
    }
    for (size_t i = 0; i < RKV_COUNT(pages); i++) {
        struct rkv_scan *scan = NULL;
        EXPECT(RKV_OK, meet("tcp", send_page, &pages[i]));
        EXPECT(RKV_OK, rkv_scan_open(client, NULL, &scan));
        EXPECT(i == 0 ? RKV_OK : RKV_PROTOCOL, rkv_scan_next(scan, &(struct rkv_bytes){0}, NULL));
        rkv_scan_close(scan);
        part();
    }
}

struct event_page {
    uint64_t number;
    size_t bytes;
    struct rkv_watch_item item; /* and two bytes of key */
};

static void send_events(int fd, const void *context)
{
    const struct event_page *page = context;
    uint8_t bytes[sizeof page->item + 2] = {0};
    memcpy(bytes, &page->item, sizeof page->item);
    struct rkv_welcome welcome = rkv_mock_welcome();
    welcome.features = RKV_FEATURE_WATCH;
    rkv_mock_greet(fd, welcome, NULL, 0);
    struct rkv_frame_header reply = {
        .type = RKV_FRAME_WATCH, .id = rkv_mock_receive(fd).id, .version = 1};
    rkv_mock_send(fd, reply, "", 0);
    reply.id = rkv_mock_receive(fd).id;
    reply.version = page->number;
    reply.size = page->bytes;
    rkv_mock_send(fd, reply, bytes, rkv_min(page->bytes, sizeof bytes));
}

TEST(a_malformed_page_of_events_is_refused_as_is_a_server_that_has_none)
{
    const struct rkv_watch_item sound = {.key_bytes = 2, .kind = RKV_EVENT_STORED};
    const struct event_page pages[] = {{2, 26, sound},
                                       {3, 26, sound},
                                       {1, 26, sound},
                                       {2, 25, sound},
                                       {2, 23, sound},
                                       {2, RKV_WATCH_PAGE_BYTES_MAX + 1, sound},
                                       {2, 24, {.kind = RKV_EVENT_STORED}},
                                       {2, 26, {.key_bytes = 2, .kind = RKV_EVENT_FLUSHED}},
                                       {2, 26, {.key_bytes = 2, .kind = 200}}};
    struct rkv_options options = {.size = sizeof options, .timeout_ms = PATIENCE_MS};
    struct rkv_watcher *watcher = NULL;
    for (size_t i = 0; i < RKV_COUNT(pages); i++) {
        rkv_mock_start(&mock, "tcp", send_events, &pages[i]);
        EXPECT(RKV_OK, rkv_watcher_open(mock.url, &options, NULL, &watcher));
        EXPECT(i == 0 ? RKV_OK : RKV_PROTOCOL,
               rkv_watcher_next(watcher, PATIENCE_MS, &(struct rkv_event){0}));
        rkv_watcher_close(watcher);
        rkv_mock_stop(&mock);
    }
    struct rkv_welcome welcome = rkv_mock_welcome();
    rkv_mock_start(&mock, "tcp", greet_with, &welcome);
    EXPECT_ERROR(RKV_UNSUPPORTED, "upgrade", rkv_watcher_open(mock.url, &options, NULL, &watcher));
    rkv_mock_stop(&mock);
}

static void list_a_damaged_value(int fd, const void *context)
{
    (void)context;
    greet(fd);
    struct rkv_frame_header reply = {
        .type = RKV_FRAME_SCAN, .status = RKV_CORRUPT, .id = rkv_mock_receive(fd).id};
    rkv_mock_send(fd, reply, "bad index", 9);

    const struct rkv_scan_item damaged = {.version = 1, .value_bytes = 4, .key_bytes = 1};
    const struct rkv_scan_item sound = {.version = 1, .key_bytes = 1, .has_value = 1};
    uint8_t page[2 + 2 * (sizeof sound + 1)] = {0};
    *(uint8_t *)mempcpy(page + 2, &damaged, sizeof damaged) = 'a';
    *(uint8_t *)mempcpy(page + 3 + sizeof damaged, &sound, sizeof sound) = 'b';
    reply = (struct rkv_frame_header){
        .type = RKV_FRAME_SCAN, .id = rkv_mock_receive(fd).id, .size = sizeof page};
    rkv_mock_send(fd, reply, page, sizeof page);
    fail_midway(fd);
}

TEST(a_scan_passes_a_damaged_value_but_not_a_damaged_page)
{
    struct rkv_scan *scan = NULL;
    struct rkv_bytes key = text("stale");
    EXPECT(RKV_OK, meet("tcp", list_a_damaged_value, NULL));
    EXPECT(RKV_OK, rkv_scan_open(client, NULL, &scan));
    EXPECT_ERROR(RKV_CORRUPT, "bad index", rkv_scan_next(scan, &key, NULL));
    assert_int_equal(key.size, 0);
    EXPECT_ERROR(RKV_CORRUPT, "bad checksum", rkv_scan_next(scan, &key, NULL));
    assert_true(same(key, text("a")));
    EXPECT(RKV_OK, rkv_scan_next(scan, &key, NULL));
    assert_true(same(key, text("b")));
    EXPECT(RKV_NOT_FOUND, rkv_scan_next(scan, &key, NULL));
    rkv_scan_close(scan);
    part();
}

static void hang_up_on_request(int fd, const void *context)
{
    (void)context;
    greet(fd);
    rkv_mock_receive(fd);
    shutdown(fd, SHUT_RDWR);
}

TEST(a_server_that_keeps_hanging_up_is_dialled_with_back_off_and_warned_of_once)
{
    warnings = 0;
    EXPECT(RKV_OK, meet("rkv", hang_up_on_request, NULL));
    rkv_set_timeout(client, 300);
    for (int calls = 0; mock.connections < 3; calls++) {
        int before = mock.connections;
        enum rkv_status status = rkv_ping(client);
        assert_true(status == RKV_UNAVAILABLE || status == RKV_TIMEOUT);
        assert_true(calls < 100 && mock.connections - before < 12);
    }
    assert_int_equal(warnings, 1);
    part();
}

struct memory {
    size_t fd_count;
    size_t slice_bytes;
    int seals;
    uint32_t life;
    uint64_t place; /* of the key's record, in a valid bucket; 0 leaves the arena all zeros */
};

static int make_memory(size_t bytes, int seals, const void *start, size_t start_bytes)
{
    int fd = memfd_create("mock", MFD_ALLOW_SEALING);
    RKV_ASSERT(fd >= 0 && ftruncate(fd, (off_t)bytes) == 0);
    RKV_ASSERT(write(fd, start, start_bytes) == (ssize_t)start_bytes);
    RKV_ASSERT(fcntl(fd, F_ADD_SEALS, seals) == 0);
    return fd;
}

static void pass_memory(int fd, const void *context)
{
    const struct memory *memory = context;
    struct rkv_welcome welcome = rkv_mock_welcome();
    uint64_t arena[2 * RKV_SEGMENT_BYTES / 8] = {0};
    if (memory->place) {
        uint64_t hash = rkv_key_hash(&welcome.geometry, text("k"));
        uint64_t location = rkv_hash_bucket(RKV_SEGMENT_BYTES, hash);
        struct rkv_bucket bucket = {0};
        bucket.entries[0].place = memory->place | rkv_place(0, 0, rkv_hash_fingerprint(hash));
        bucket.checksum = rkv_seal(&welcome.geometry, location, &bucket, sizeof bucket);
        memcpy(&arena[location / 8], &bucket, sizeof bucket);
        arena[0] = rkv_directory_entry(RKV_SEGMENT_BYTES);
    }
    int fds[] = {make_memory(RKV_LIFE_BYTES, F_SEAL_SHRINK, &memory->life, sizeof memory->life),
                 make_memory(memory->slice_bytes, memory->seals, arena, sizeof arena)};
    rkv_mock_greet(fd, welcome, fds, memory->fd_count);
    close(fds[0]);
    close(fds[1]);
    struct rkv_frame_header reply = {
        .type = RKV_FRAME_GET, .id = rkv_mock_receive(fd).id, .size = 5, .version = 1};
    rkv_mock_send(fd, reply, "asked", 5);
}

TEST(memory_that_could_vanish_or_has_no_owner_is_not_mapped)
{
    const struct {
        struct memory memory;
        enum rkv_status status;
        const char *words;
    } cases[] = {
        {{1, MOCK_ARENA_BYTES, F_SEAL_SHRINK, 1, 0}, RKV_PROTOCOL, "descriptors"},
        {{2, MOCK_ARENA_BYTES / 2, F_SEAL_SHRINK, 1, 0}, RKV_PROTOCOL, "in place of"},
        {{2, MOCK_ARENA_BYTES, F_SEAL_GROW, 1, 0}, RKV_PROTOCOL, "sealed"},
        {{2, MOCK_ARENA_BYTES, F_SEAL_SHRINK, 0, 0}, RKV_UNAVAILABLE, "ended"},
        {{2, MOCK_ARENA_BYTES, F_SEAL_SHRINK, FUTEX_OWNER_DIED | 1, 0}, RKV_UNAVAILABLE, "ended"},
    };
    for (size_t i = 0; i < RKV_COUNT(cases); i++) {
        EXPECT_ERROR(cases[i].status, cases[i].words, meet("local", pass_memory, &cases[i].memory));
        part();
    }
}

TEST(an_index_that_leads_nowhere_falls_back_to_a_request)
{
    const uint64_t places[] = {0,
                               rkv_place(4096, 64, 0),
                               rkv_place(4096, 8, 0),
                               rkv_place(4096, 131064, 0),
                               rkv_place(MOCK_ARENA_BYTES - 32, 64, 0),
                               rkv_place(RKV_ARENA_BYTES_MAX - 64, 64, 0)};
    for (size_t i = 0; i < RKV_COUNT(places); i++) {
        struct memory memory = {2, MOCK_ARENA_BYTES, F_SEAL_SHRINK, 1, places[i]};
        struct rkv_bytes value = {0};
        EXPECT(RKV_OK, meet("local", pass_memory, &memory));
        EXPECT(RKV_OK, rkv_get(client, text("k"), &value));
        assert_true(same(value, text("asked")));
        part();
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bad_greeting_is_refused),
        cmocka_unit_test(a_malformed_map_of_shards_is_refused),
        cmocka_unit_test(a_stranger_or_a_refusal_is_reported_in_safe_words),
        cmocka_unit_test(a_refusal_with_an_unknown_status_keeps_its_message),
        cmocka_unit_test(a_bad_reply_to_a_get_is_a_protocol_error),
        cmocka_unit_test(a_reply_that_fails_midway_ends_its_call_and_keeps_the_connection),
        cmocka_unit_test(a_scan_passes_a_damaged_value_but_not_a_damaged_page),
        cmocka_unit_test(a_bad_reply_to_a_write_leaves_it_in_doubt),
        cmocka_unit_test(a_malformed_page_of_keys_is_refused),
        cmocka_unit_test(a_malformed_page_of_events_is_refused_as_is_a_server_that_has_none),
        cmocka_unit_test(
            a_server_that_keeps_hanging_up_is_dialled_with_back_off_and_warned_of_once),
        cmocka_unit_test(memory_that_could_vanish_or_has_no_owner_is_not_mapped),
        cmocka_unit_test(an_index_that_leads_nowhere_falls_back_to_a_request),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
