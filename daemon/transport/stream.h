/* Tagged messages in both directions of one TCP connection. README.md here has the format.
 *
 * Data goes from the socket straight into its receive, and is opened there. It is sealed a record
 * at a time, each of which the kernel copies while it is still in the cache. A stream never stops
 * reading, since one channel's message must not hold up another's: what comes before its receive is
 * kept until then. One thread at a time uses a stream. */
#pragma once

#include "base/error.h"
#include "base/list.h"
#include "daemon/transport/cipher.h"

enum { STREAM_RECORD_BYTES = 128 << 10, STREAM_AHEAD_BYTES = 8 << 10 };

struct stream_transfer {
    struct list link;
    struct stream *stream;
    uint64_t tag;
    char *data;
    size_t bytes; /* once a receive has ended, those that it got */
    bool is_receive, may_be_shorter;
    int status; /* at its end; the stream has the reason for a failure */
};

struct stream_header {
    uint64_t tag, bytes;
};

struct stream {
    int fd; /* -1 until it is connected, which transfers wait for */
    struct cipher out, in;
    struct list *ended; /* where transfers go at their end */
    int failure;
    struct error_copy reason;

    struct list sends;
    struct stream_writer {
        bool has_begun, is_blocked;
        size_t done;   /* of the first send: bytes sealed, or else written with the header */
        char *records; /* sealed, and not yet written from `start` to `end` */
        size_t capacity, start, end;
    } writer;

    struct list receives, early;
    struct stream_reader {
        enum { READS_HEADER, READS_RECORD, READS_TAG } part;
        size_t filled; /* of that part */
        struct {
            struct stream_header header;
            uint8_t tag[CIPHER_TAG_BYTES];
        } head;
        struct stream_transfer *transfer; /* the message's receive, or its place in `early` */
        bool is_early;
        size_t done; /* its bytes in whole records */
        size_t start, end;
        char ahead[STREAM_AHEAD_BYTES]; /* so that a small message takes one system call */
    } reader;
};

void stream_init(struct stream *stream, struct list *ended);
/* It forgets its transfers. */
void stream_deinit(struct stream *stream);

void stream_post(struct stream *stream, struct stream_transfer *transfer);
/* Writes until the socket is full, and then sets `writer.is_blocked`. */
void stream_write(struct stream *stream);
/* It may leave input in the socket, so that the owner can soon use what has arrived. */
void stream_read(struct stream *stream);
/* For the thread's last error. Whole messages that have arrived can still be received. */
void stream_fail(struct stream *stream, int status);
