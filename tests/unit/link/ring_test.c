/* What the rings add to the contract: wake-ups, and a peer that writes whatever it likes. */
#include <fcntl.h>
#include <poll.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

#include "common/base/util.h"
#include "common/link/ring_link.h"

#define HEADER_BYTES sizeof(struct rkv_frame_header)
#define PATIENCE_MS 120000
#define ECHOES 3000

enum {
    SERVER,
    CLIENT
};

static int sockets[2], memory;
static struct rkv_link *links[2];
static uint8_t *shared, *requests; /* as the client can map them */

static int open_pair(void **state)
{
    (void)state;
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets), 0);
    assert_int_equal(rkv_ring_link_create(sockets[SERVER], &memory, &links[SERVER], NULL), RKV_OK);
    assert_int_equal(rkv_ring_link_join(sockets[CLIENT], memory, &links[CLIENT], NULL), RKV_OK);
    shared = mmap(NULL, RKV_RINGS_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    assert_ptr_not_equal(shared, MAP_FAILED);
    requests = shared + RKV_RING_CONTROL_BYTES;
    return 0;
}

static int close_pair(void **state)
{
    (void)state;
    for (int end = 0; end < 2; end++) {
        rkv_ring_link_close(links[end]);
        close(sockets[end]);
    }
    munmap(shared, RKV_RINGS_BYTES);
    close(memory);
    return 0;
}

/* Returns false if there is no room. */
static bool send_frame(int end, uint32_t id, size_t data_bytes)
{
    struct rkv_link *link = links[end];
    void *out = link->ops->append(link, HEADER_BYTES + 3 + data_bytes);
    if (out) {
        struct rkv_frame_header header = {.type = RKV_FRAME_PUT, .id = id};
        memset(rkv_frame_begin(out, header, (struct rkv_bytes){"key", 3}, data_bytes), 'v',
               data_bytes);
    }
    (void)link->ops->flush(link, NULL);
    return out;
}

static bool take_frame(int end, uint32_t *id)
{
    struct rkv_link *link = links[end];
    struct rkv_frame frame;
    if (link->ops->peek(link, &frame, NULL) != RKV_OK)
        return false;
    *id = frame.header.id;
    link->ops->consume(link);
    (void)link->ops->flush(link, NULL);
    return true;
}

static bool rung(int end, int wait_ms)
{
    return poll(&(struct pollfd){.fd = sockets[end], .events = POLLIN}, 1, wait_ms) == 1;
}

static void only_an_armed_end_is_rung_and_only_once(void **state)
{
    (void)state;
    uint32_t id;
    assert_true(send_frame(CLIENT, 1, 10));
    assert_true(rkv_ring_link_arm(links[SERVER]));
    rkv_ring_link_disarm(links[SERVER]);
    assert_true(send_frame(CLIENT, 2, 10));
    assert_true(take_frame(SERVER, &id) && take_frame(SERVER, &id));
    assert_false(rung(SERVER, 0) || rung(CLIENT, 0));

    assert_false(rkv_ring_link_arm(links[SERVER]));
    assert_true(send_frame(CLIENT, 3, 10) && send_frame(CLIENT, 4, 10));
    char bells[8];
    assert_int_equal(recv(sockets[SERVER], bells, sizeof bells, MSG_PEEK), 1);

    /* It finds the frames by itself, so that bell must not end its next sleep. */
    assert_true(take_frame(SERVER, &id) && take_frame(SERVER, &id));
    assert_false(rkv_ring_link_arm(links[SERVER]));
    assert_false(rung(SERVER, 0));
}

static void room_rings_only_an_end_that_lacked_it(void **state)
{
    (void)state;
    uint32_t id;
    assert_true(send_frame(CLIENT, 1, 60000));
    assert_false(rkv_ring_link_arm(links[CLIENT]));
    assert_true(take_frame(SERVER, &id));
    assert_false(rung(CLIENT, 0));

    while (send_frame(CLIENT, 2, 60000))
        continue;
    assert_false(rkv_ring_link_arm(links[CLIENT]));
    assert_true(take_frame(SERVER, &id));
    assert_true(rung(CLIENT, 0));
}

static void sleep_for_news(int end)
{
    if (rkv_ring_link_arm(links[end]))
        return;
    RKV_ASSERT(rung(end, PATIENCE_MS));
    rkv_ring_link_readable(links[end], false);
}

/* Sends or takes in bursts that overfill the ring, and never spins. */
static void *converse(void *argument)
{
    int end = argument ? SERVER : CLIENT;
    for (uint32_t number = 0; number < ECHOES; number++) {
        uint32_t id = number;
        bool sends = (number % 16 < 8 || number % 2) == (end == CLIENT);
        while (!(sends ? send_frame(end, id, number % 16 < 8 ? 50000 : 8) : take_frame(end, &id)))
            sleep_for_news(end);
        RKV_ASSERT(id == number);
    }
    return NULL;
}

static void two_threads_that_always_sleep_lose_no_wake_up(void **state)
{
    (void)state;
    pthread_t server;
    assert_int_equal(pthread_create(&server, NULL, converse, links), 0);
    converse(NULL);
    assert_int_equal(pthread_join(server, NULL), 0);
}

static void a_frame_that_was_peeked_cannot_be_rewritten(void **state)
{
    (void)state;
    struct rkv_frame frame;
    assert_true(send_frame(CLIENT, 7, 4));
    for (int i = 0; i < 2; i++) {
        assert_int_equal(links[SERVER]->ops->peek(links[SERVER], &frame, NULL), RKV_OK);
        memset(shared, 0xff, RKV_RINGS_BYTES);
        assert_int_equal(frame.header.id, 7);
        assert_true(rkv_bytes_equal(frame.key, (struct rkv_bytes){"key", 3}));
        assert_true(rkv_bytes_equal(frame.data, (struct rkv_bytes){"vvvv", 4}));
    }
}

static void the_client_cannot_resize_or_seal_the_rings(void **state)
{
    (void)state;
    assert_int_equal(ftruncate(memory, 0), -1);
    assert_int_equal(ftruncate(memory, (off_t)2 * RKV_RINGS_BYTES), -1);
    assert_int_equal(fcntl(memory, F_ADD_SEALS, F_SEAL_FUTURE_WRITE), -1);
}

static void scribble(unsigned *random)
{
    static const uint32_t edges[] = {0, 1, 8, 47, 48, 56, 65528, 65536, RKV_RING_BYTES, UINT32_MAX};
    uint32_t word = rand_r(random) % 2 ? edges[(size_t)rand_r(random) % RKV_COUNT(edges)]
                                       : (uint32_t)rand_r(random) >> rand_r(random) % 31;
    /* A word of either board, or one near the start of an entry. */
    uint32_t written;
    memcpy(&written, shared, sizeof written);
    uint8_t *at = rand_r(random) % 2 ? shared + (size_t)rand_r(random) % 6 * 128
                                     : requests + (written + (uint32_t)rand_r(random) % 6 * 4) %
                                                      (RKV_RING_BYTES - 4);
    send_frame(CLIENT, 1, (size_t)rand_r(random) % 100);
    memcpy(at, &word, sizeof word);
}

static uint64_t read_all(struct rkv_bytes bytes)
{
    return rkv_checksum(bytes.data, bytes.size, 0);
}

static void garbage_gives_whole_frames_or_a_final_failure(void **state)
{
    const char *seed = getenv("RKV_SEED");
    unsigned random = seed ? (unsigned)strtoul(seed, NULL, 10) : 1, failures = 0, frames = 0;
    print_message("RKV_SEED=%u\n", random);
    for (int round = 0; round < 5000; round++) {
        struct rkv_link *link = links[SERVER];
        struct rkv_bytes keys[8];
        struct rkv_frame frame;
        enum rkv_status status;
        send_frame(CLIENT, 1, (size_t)rand_r(&random) % 60000);
        scribble(&random);
        for (size_t i = link->ops->foresee(link, keys, RKV_COUNT(keys)); i-- > 0;)
            read_all(keys[i]);
        for (size_t bytes = 0; (status = link->ops->peek(link, &frame, NULL)) == RKV_OK; frames++) {
            assert_int_equal(frame.header.bytes, HEADER_BYTES + frame.key.size + frame.data.size);
            assert_in_range(bytes += frame.header.bytes, 0, 2 * RKV_RING_BYTES);
            read_all(frame.key);
            read_all(frame.data);
            link->ops->consume(link);
            send_frame(SERVER, 1, (size_t)rand_r(&random) % 60000);
        }
        rkv_ring_link_arm(link);
        rkv_ring_link_trim(link);
        if (status == RKV_NOT_FOUND)
            continue;
        assert_int_equal(status, RKV_PROTOCOL);
        memset(shared, 0, RKV_RING_CONTROL_BYTES);
        assert_int_equal(link->ops->peek(link, &frame, NULL), RKV_PROTOCOL);
        failures++;
        close_pair(state);
        open_pair(state);
    }
    assert_true(failures > 100 && frames > 1000);
}

static uint64_t allocated_bytes(void)
{
    struct stat file;
    assert_int_equal(fstat(memory, &file), 0);
    return (uint64_t)file.st_blocks * 512;
}

static void light_use_takes_few_pages_and_a_trim_returns_the_rest(void **state)
{
    (void)state;
    uint32_t id;
    if (sysconf(_SC_PAGESIZE) != 4096)
        skip();
    for (int i = 0; i < 10000; i++)
        assert_true(send_frame(SERVER, 1, 100) && take_frame(CLIENT, &id));
    assert_in_range(allocated_bytes(), 1, 32 * RKV_KIB);

    assert_true(send_frame(SERVER, 2, 60000));
    rkv_ring_link_trim(links[SERVER]);
    assert_true(take_frame(CLIENT, &id) && id == 2);
    rkv_ring_link_trim(links[SERVER]);
    assert_int_equal(allocated_bytes(), RKV_RING_CONTROL_BYTES);
    assert_true(send_frame(SERVER, 3, 100) && take_frame(CLIENT, &id) && id == 3);
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, open_pair, close_pair)

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(only_an_armed_end_is_rung_and_only_once),
        CASE(room_rings_only_an_end_that_lacked_it),
        CASE(two_threads_that_always_sleep_lose_no_wake_up),
        CASE(a_frame_that_was_peeked_cannot_be_rewritten),
        CASE(the_client_cannot_resize_or_seal_the_rings),
        CASE(garbage_gives_whole_frames_or_a_final_failure),
        CASE(light_use_takes_few_pages_and_a_trim_returns_the_rest),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
