/* Two streams, between which the test carries the bytes itself. */
#include <string.h>
#include <sys/socket.h>

#include "base/cleanup.h"
#include "daemon/net/address.h"
#include "daemon/transport/stream.h"
#include "tests/support/unit.h"

enum {
    HEAD_BYTES = sizeof(struct stream_header) + CIPHER_TAG_BYTES,
    RECORD_BYTES = STREAM_RECORD_BYTES + CIPHER_TAG_BYTES,
    MESSAGE_BYTES = 2 * STREAM_RECORD_BYTES,
    SEALED_BYTES = HEAD_BYTES + 2 * RECORD_BYTES,
};

static const struct key key = {{7}};
static char message[MESSAGE_BYTES], arrived[2][MESSAGE_BYTES], wire[2 * SEALED_BYTES];

struct end {
    struct stream stream;
    struct list ended;
    struct stream_transfer transfers[2];
    int far;
};

static void end_init(struct end *end, enum cipher_kind kind) {
    int fds[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    list_init(&end->ended);
    stream_init(&end->stream, &end->ended);
    end->stream.fd = fds[0];
    end->far = fds[1];
    assert_int_equal(cipher_init(&end->stream.out, kind, &key), 0);
    assert_int_equal(cipher_init(&end->stream.in, kind, &key), 0);
}

static void end_deinit(struct end *end) {
    stream_deinit(&end->stream);
    fd_close(&end->far);
}

static void post(struct end *end, uint64_t tag, bool is_receive) {
    end->transfers[tag] = (struct stream_transfer){
        .tag = tag, is_receive ? arrived[tag] : message, MESSAGE_BYTES, is_receive, .status = 1};
    stream_post(&end->stream, &end->transfers[tag]);
}

/* Leaves two messages on the wire, and returns their length. */
static size_t record(enum cipher_kind kind) {
    for (size_t index = 0; index < MESSAGE_BYTES; index++)
        message[index] = (char)(index % 251);
    memset(arrived, 0, sizeof arrived);
    struct end sender;
    end_init(&sender, kind);
    post(&sender, 0, false);
    post(&sender, 1, false);
    size_t bytes = 0;
    for (ssize_t got; (got = read(sender.far, wire + bytes, sizeof wire - bytes)) > 0;) {
        bytes += (size_t)got;
        stream_write(&sender.stream);
    }
    assert_int_equal(sender.transfers[1].status, 0);
    end_deinit(&sender);
    return bytes;
}

static void play(struct end *receiver, size_t from, size_t until) {
    while (from < until && !receiver->stream.failure) {
        ssize_t sent = send(receiver->far, wire + from, MIN(until - from, 30011), MSG_NOSIGNAL);
        assert_true(sent > 0);
        from += (size_t)sent;
        for (int turn = 0; turn < 4; turn++)
            stream_read(&receiver->stream);
    }
}

TEST(only_a_trusted_network_sees_the_data) {
    for (enum cipher_kind kind = CIPHER_NONE; kind <= cipher_fastest(); kind++) {
        size_t bytes = record(kind);
        assert_int_equal(memmem(wire, bytes, message + 100, 16) != NULL, kind == CIPHER_NONE);
        if (kind != CIPHER_NONE)
            assert_memory_not_equal(wire + HEAD_BYTES, wire + SEALED_BYTES + HEAD_BYTES, 16);
    }
}

TEST(a_receive_may_come_at_any_point_of_its_message) {
    static const size_t points[] = {0,
                                    5,
                                    HEAD_BYTES,
                                    HEAD_BYTES + 1,
                                    HEAD_BYTES + RECORD_BYTES - 3,
                                    HEAD_BYTES + RECORD_BYTES + 9000,
                                    SEALED_BYTES + 40};
    for (enum cipher_kind kind = CIPHER_NONE; kind <= cipher_fastest(); kind++) {
        for (size_t index = 0; index < ARRAY_LENGTH(points); index++) {
            size_t bytes = record(kind);
            struct end receiver;
            end_init(&receiver, kind);
            play(&receiver, 0, points[index]);
            post(&receiver, 1, true);
            post(&receiver, 0, true);
            play(&receiver, points[index], bytes);
            for (size_t tag = 0; tag < 2; tag++) {
                assert_int_equal(receiver.transfers[tag].status, 0);
                assert_memory_equal(arrived[tag], message, MESSAGE_BYTES);
            }
            end_deinit(&receiver);
        }
    }
}

/* The messages before `first_bad` must still arrive. */
static void require_refusal(enum cipher_kind kind, size_t first_bad, bool is_early) {
    struct end receiver;
    end_init(&receiver, kind);
    if (is_early)
        play(&receiver, 0, sizeof wire);
    post(&receiver, 0, true);
    post(&receiver, 1, true);
    if (!is_early)
        play(&receiver, 0, sizeof wire);
    for (size_t tag = 0; tag < 2; tag++)
        assert_int_equal(receiver.transfers[tag].status, tag < first_bad ? 0 : GRADBUS_EPROTOCOL);
    assert_non_null(strstr(receiver.stream.reason.text, "changed, repeated or reordered"));
    end_deinit(&receiver);
}

static void swap(size_t first, size_t second, size_t bytes) {
    for (size_t index = 0; index < bytes; index++) {
        char held = wire[first + index];
        wire[first + index] = wire[second + index];
        wire[second + index] = held;
    }
}

TEST(a_changed_repeated_dropped_or_moved_record_fails_its_receive) {
    /* In the tag, the length, the header's own tag, the data, and each record's tag. */
    static const size_t places[] = {
        0, 10, 20, 5000, HEAD_BYTES + RECORD_BYTES - 1, SEALED_BYTES - 1, SEALED_BYTES + 8};
    for (enum cipher_kind kind = CIPHER_CHACHA20_POLY1305; kind <= cipher_fastest(); kind++) {
        for (size_t index = 0; index < 2 * ARRAY_LENGTH(places); index++) {
            record(kind);
            wire[places[index / 2]] ^= 1;
            require_refusal(kind, places[index / 2] / SEALED_BYTES, index % 2);
        }
        record(kind);
        swap(HEAD_BYTES, HEAD_BYTES + RECORD_BYTES, RECORD_BYTES);
        require_refusal(kind, 0, false);
        record(kind);
        swap(0, SEALED_BYTES, SEALED_BYTES);
        require_refusal(kind, 0, false);
        record(kind);
        memcpy(wire + SEALED_BYTES, wire, SEALED_BYTES);
        require_refusal(kind, 1, false);
        record(kind);
        memmove(wire + HEAD_BYTES, wire + HEAD_BYTES + RECORD_BYTES, SEALED_BYTES);
        require_refusal(kind, 0, false);
    }
}

/* A cipher with no context of OpenSSL's uses libsodium. */
TEST(openssl_and_libsodium_agree_across_a_change_of_key) {
    if (cipher_fastest() != CIPHER_AES_256_GCM) {
        print_message("skipped: this CPU has no AES instructions\n");
        skip();
    }
    struct cipher ciphers[2] = {[1] = {CIPHER_AES_256_GCM, key}};
    assert_int_equal(cipher_init(&ciphers[0], CIPHER_AES_256_GCM, &key), 0);
    ciphers[0].bytes = ciphers[1].bytes = CIPHER_BYTES_PER_KEY - 40;
    for (size_t turn = 0; turn < 6; turn++) {
        uint8_t sealed[7 + CIPHER_TAG_BYTES];
        assert_true(cipher_seal(&ciphers[turn % 2], "a model", 7, sealed));
        assert_true(cipher_open(&ciphers[1 - turn % 2], sealed, 7, sealed + 7));
        assert_memory_equal(sealed, "a model", 7);
    }
    assert_memory_not_equal(&ciphers[0].key, &key, sizeof key);
    cipher_deinit(&ciphers[0]);
}

static bool is_private(const char *text) {
    struct host_port place;
    struct addresses found;
    assert_int_equal(host_port_parse("it", text, 0, &place), 0);
    host_port_resolve(&place, &found);
    assert_int_equal(found.count, 1);
    return address_is_private(found.each);
}

TEST(private_ranges_end_where_they_should) {
    static const char *const pairs[][2] = {
        {"10.255.0.1:1", "11.0.0.1:1"},     {"172.16.0.1:1", "172.15.255.1:1"},
        {"172.31.255.1:1", "172.32.0.1:1"}, {"192.168.0.1:1", "192.169.0.1:1"},
        {"100.127.0.1:1", "100.128.0.1:1"}, {"127.0.1.1:1", "128.0.0.1:1"},
        {"[fd00::1]:1", "[2001:db8::1]:1"}, {"[::1]:1", "[a00::1]:1"}};
    for (size_t index = 0; index < ARRAY_LENGTH(pairs); index++)
        assert_true(is_private(pairs[index][0]) && !is_private(pairs[index][1]));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_a_trusted_network_sees_the_data),
        cmocka_unit_test(a_receive_may_come_at_any_point_of_its_message),
        cmocka_unit_test(a_changed_repeated_dropped_or_moved_record_fails_its_receive),
        cmocka_unit_test(openssl_and_libsodium_agree_across_a_change_of_key),
        cmocka_unit_test(private_ranges_end_where_they_should),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
