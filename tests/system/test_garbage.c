/* A client that breaks the protocol, beside a job that must not notice. */
#include <poll.h>

#include <sys/socket.h>

#include "base/clock.h"
#include "collective/lane.h"
#include "kernels/task.h"
#include "libclient/core/channel.h"
#include "shm/doorbell.h"
#include "tests/system/harness.h"

enum { BYSTANDER_FLOATS = 50000 };

static void work_until_told(struct rank *self) {
    float *floats = floats_new(self, BYSTANDER_FLOATS, false);
    for (int32_t is_told = 0; !is_told; shared->counters[1]++) {
        gradbus_request *request;
        OK(sum_and_check(self->group, floats, BYSTANDER_FLOATS,
                         &(gradbus_call){.request = &request}));
        is_told = shared->counters[0];
        OK(gradbus_allreduce(self->group, &is_told, &is_told, 1, GRADBUS_I32, GRADBUS_MIN, NULL));
        usleep(1000);
    }
}

static void beside_another_job(void (*misbehave)(void)) {
    team_start(2, work_until_told);
    AWAIT(shared->counters[1]);
    misbehave();
    shared->counters[0]++;
    team_finish();
}

static void scramble(void *memory, size_t bytes, uint64_t *rng) {
    for (size_t at = 0; at < bytes; at++)
        ((unsigned char *)memory)[at] = (unsigned char)random_below(rng, 256);
}

static int open_socket(void) {
    int fd = endpoint_connect(getenv("GRADBUS_SOCKET"), 100 * NS_PER_S);
    REQUIRE(fd >= 0);
    return fd;
}

static struct wire_welcome greet(int fd, uint32_t version) {
    struct wire_hello hello = {WIRE_MAGIC, version, version, "rogue"};
    struct wire_welcome welcome;
    REQUIRE(wire_send(fd, &hello, sizeof hello, NULL) == 0);
    REQUIRE(read(fd, &welcome, sizeof welcome) == sizeof welcome);
    return welcome;
}

static void await_hang_up(int fd) {
    AWAIT(poll(&(struct pollfd){fd, POLLRDHUP, 0}, 1, 0) == 1);
    close(fd);
}

static void send_noise(void) {
    uint64_t rng = 1;
    for (int round = 0; round < 100; round++) {
        int fd = open_socket();
        if (round % 2)
            REQUIRE(greet(fd, WIRE_VERSION).status == 0);
        char noise[4 * sizeof(struct wire_request)];
        scramble(noise, sizeof noise, &rng);
        size_t bytes =
            round % 4 == 1 ? sizeof(struct wire_request) : random_below(&rng, sizeof noise);
        REQUIRE(wire_send(fd, noise, bytes,
                          &(struct wire_fds){.fds = {STDERR_FILENO}, .count = 1}) == 0);
        await_hang_up(fd);
    }
    daemon_await_log("its first message is no greeting");
}

TEST(noise_on_the_socket_drops_that_client_alone) {
    size_t descriptors = daemon_descriptors();
    beside_another_job(send_noise);
    AWAIT(daemon_descriptors() == descriptors);
}

static void send_requests_with_random_fields(void) {
    uint64_t rng = 2;
    for (int round = 0; round < 150; round++) {
        int fd = open_socket();
        greet(fd, WIRE_VERSION);
        struct wire_request request = {.type = WIRE_JOIN,
                                       .meet = {NS_PER_S, .size = 1, .name = "g"}};
        wire_send(fd, &request, sizeof request, NULL);
        for (int count = 0; count < 8; count++) {
            /* Mostly small numbers, which get past the first checks. */
            uint32_t words[sizeof request / 4];
            for (size_t word = 0; word < ARRAY_LENGTH(words); word++)
                words[word] =
                    (uint32_t)(random_below(&rng, 8) ? random_below(&rng, 3) : random_mix(rng, 1));
            words[0] = 1 + (uint32_t)random_below(&rng, WIRE_MEMBER_REQUEST);
            words[1] = 1;
            wire_send(fd, words, sizeof words, NULL);
        }
        shutdown(fd, SHUT_WR);
        await_hang_up(fd);
    }
}

TEST(requests_with_random_fields_do_no_harm) {
    daemon_restart("--memory-limit=64M");
    size_t descriptors = daemon_descriptors();
    beside_another_job(send_requests_with_random_fields);
    AWAIT(daemon_descriptors() == descriptors);
}

/* False once the daemon has hung up. */
static bool exchange(int fd, const struct wire_request *request, struct view *view) {
    static union accumulator_room room;
    if (wire_send(fd, request, sizeof *request, NULL) < 0 ||
        read(fd, &room, sizeof room) < (ssize_t)offsetof(struct accumulator_reply, receipt))
        return false;
    *view = room.reply.view;
    return true;
}

/* Mostly what the view allows, but with a model that is not its own. */
static struct member_request draw_member_request(const struct view *view, uint64_t *rng) {
    static const uint32_t verbs[] = {VERB_SUBMIT, VERB_SUBMIT, VERB_SUBMIT, VERB_SKIP, VERB_LOOK};
    struct member_request request = {verbs[random_below(rng, ARRAY_LENGTH(verbs))],
                                     __builtin_ffs((int)view->free_slots) - 1, 1,
                                     view->position.stamp};
    if (random_below(rng, 12) == 0) {
        request.verb = (uint32_t)random_below(rng, VERB_MAP + 1);
        request.value = 1 + random_below(rng, request.verb == VERB_RESTORE ? 1000 : 40);
        request.is_reading = (uint8_t)random_below(rng, 2);
    }
    request.verb = request.verb == VERB_SUBMIT && request.slot < 0 ? VERB_SKIP : request.verb;
    return request;
}

static void request_at_random(void) {
    uint64_t rng = 3;
    for (uint64_t round = 0; round < 30; round++) {
        int fds[2];
        struct view view = {0};
        struct wire_request request = {.type = WIRE_ENROL};
        /* The first holds the rounds open. The second has its stamp, and may lie about the round.
         */
        for (uint64_t index = 0; index < 2; index++) {
            request.enrolment = (struct enrolment){
                "a",
                {8, 0, 1, 0, 100 * NS_PER_S, 1, GRADBUS_F32, 0, 1, 1, MAX_PARALLEL, 2, 1, 1},
                {1 + index},
                {index * (round % 2) * 1000, 0, 1 + round},
                {1, MAX_PARALLEL}};
            fds[index] = open_socket();
            greet(fds[index], WIRE_VERSION);
            REQUIRE(exchange(fds[index], &request, &view));
        }
        request.type = WIRE_MEMBER_REQUEST;
        int count = 0;
        do
            request.request = draw_member_request(&view, &rng);
        while (++count < 150 && exchange(fds[1], &request, &view));
        close(fds[0]);
        close(fds[1]);
    }
}

TEST(member_requests_with_random_fields_do_no_harm) {
    size_t descriptors = daemon_descriptors();
    beside_another_job(request_at_random);
    AWAIT(daemon_descriptors() == descriptors);
}

static void never_read_a_reply(void) {
    int silent = open_socket();
    int fd = open_socket();
    greet(fd, WIRE_VERSION);
    struct wire_request request = {.type = WIRE_ARENA};
    while (send(fd, &request, sizeof request, MSG_NOSIGNAL) > 0) {
    }
    await_hang_up(fd);
    daemon_await_log("cannot send a reply");
    close(silent);
}

TEST(the_daemon_never_blocks_on_a_client) {
    beside_another_job(never_read_a_reply);
}

TEST(a_greeting_of_another_version_is_refused_with_the_daemons_own) {
    for (uint32_t version = WIRE_VERSION - 1; version <= WIRE_VERSION + 1; version += 2) {
        int fd = open_socket();
        struct wire_welcome refusal = greet(fd, version);
        assert_int_equal(refusal.status, GRADBUS_EUNSUPPORTED);
        assert_int_equal(refusal.version, WIRE_VERSION);
        await_hang_up(fd);
    }
}

static struct rank join_rogue_job(void) {
    struct rank self = {.size = 1};
    gradbus_join_options options = join_options(NULL, 0, 1);
    OK(gradbus_connect(&(gradbus_connect_options){.job = "rogue"}, &self.client));
    OK(gradbus_join(self.client, &options, &self.group));
    floats_new(&self, 1024, false);
    return self;
}

static void forge(const struct channel_map *map, uint64_t sequence,
                  const struct descriptor *descriptor) {
    struct ring_entry *entry = ring_entry(map, 0, sequence);
    entry->lane = lane_make(sequence, 0);
    doorbell_delegate(map, sequence);
    ring_entry_publish(entry, sequence, descriptor);
    doorbell_ring_again(map, sequence);
}

static void forge_descriptors(void) {
    const uint8_t sum = KIND_ALLREDUCE;
    const struct descriptor forgeries[] = {
        {.count = 1025, .kind = sum, .dtype = GRADBUS_F32},
        {.count = 1, .recv = 1 << 20, .kind = sum},
        {.count = 1, .send = place_make(MAX_ARENAS + 1, 0), .kind = sum},
        {.count = UINT64_MAX / 4 + 2, .kind = sum, .dtype = GRADBUS_F32},
        {.count = 1, .kind = 200},
        {.count = 1, .kind = sum, .dtype = 200},
        {.count = 1, .kind = sum, .op = TASK_COPY},
        {.count = 1, .kind = KIND_BROADCAST, .root = 1},
    };
    for (size_t index = 0; index < ARRAY_LENGTH(forgeries); index++) {
        struct rank self = join_rogue_job();
        forge(&self.group->channels[0]->map, FIRST_SEQUENCE, &forgeries[index]);
        AWAIT(gradbus_group_status(self.group) < 0);
        FAILS(gradbus_group_status(self.group), GRADBUS_EPROTOCOL,
              "#1 on group \"world\" is corrupt");
        gradbus_disconnect(self.client);
    }
}

TEST(a_forged_descriptor_fails_its_group_alone) {
    beside_another_job(forge_descriptors);
}

TEST(forged_ranges_that_overlap_are_harmless) {
    struct rank self = join_rogue_job();
    const struct channel_map *map = &self.group->channels[0]->map;
    forge(map, FIRST_SEQUENCE,
          &(struct descriptor){.count = 100, .recv = 8, .kind = KIND_BROADCAST});
    AWAIT(ring_entry(map, 0, FIRST_SEQUENCE)->lane == lane_make(FIRST_SEQUENCE, 1));
    gradbus_disconnect(self.client);
}

static void scribble_on_shared_memory(void) {
    uint64_t rng = 3;
    for (int round = 0; round < 30; round++) {
        struct rank self = join_rogue_job();
        const struct channel_map *map = &self.group->channels[0]->map;
        for (uint64_t step = 0; step < 200; step++) {
            uint64_t sequence = FIRST_SEQUENCE + step;
            struct descriptor descriptor = {.count = random_below(&rng, 512),
                                            .kind = (uint8_t)random_below(&rng, KIND_COUNT),
                                            .flags = (uint8_t)random_below(&rng, 4)};
            ring_entry(map, 0, sequence)->staged_rounds = random_mix(rng, 0);
            forge(map, sequence, &descriptor);
            if (!random_below(&rng, 20))
                scramble((char *)ring_entry(map, 0, sequence) + random_below(&rng, 48), 4, &rng);
            sched_yield();
        }
        scramble(map->page, channel_area_offset(1, 0) + offsetof(struct rank_area, eager), &rng);
        if (round % 2)
            scramble(self.group->group_page.shared, group_page_bytes(1), &rng);
        gradbus_disconnect(self.client);
    }
}

TEST(scribbling_on_rings_and_group_pages_harms_no_other_job) {
    size_t descriptors = daemon_descriptors();
    beside_another_job(scribble_on_shared_memory);
    AWAIT(daemon_descriptors() == descriptors);
}

TEST(a_client_cannot_resize_an_arena) {
    struct rank self = join_rogue_job();
    int fd = self.client->connection.socket;
    struct wire_request request = {.type = WIRE_ARENA};
    struct wire_reply reply;
    struct wire_fds fds;
    assert_int_equal(wire_send(fd, &request, sizeof request, NULL), 0);
    AWAIT(wire_receive(fd, &reply, sizeof reply, &fds) > 0);
    assert_int_equal(fds.count, 1);
    assert_true(ftruncate(fds.fds[0], 0) < 0 && errno == EPERM);
    wire_fds_close(&fds);
    gradbus_disconnect(self.client);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(noise_on_the_socket_drops_that_client_alone),
        SYSTEM_TEST(requests_with_random_fields_do_no_harm),
        SYSTEM_TEST(member_requests_with_random_fields_do_no_harm),
        SYSTEM_TEST(the_daemon_never_blocks_on_a_client),
        SYSTEM_TEST(a_greeting_of_another_version_is_refused_with_the_daemons_own),
        SYSTEM_TEST(a_forged_descriptor_fails_its_group_alone),
        SYSTEM_TEST(forged_ranges_that_overlap_are_harmless),
        SYSTEM_TEST(scribbling_on_rings_and_group_pages_harms_no_other_job),
        SYSTEM_TEST(a_client_cannot_resize_an_arena),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
