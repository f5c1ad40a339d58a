#include "daemon/transport/stream.h"

#include <string.h>
#include <sys/socket.h>

#include "base/cleanup.h"

enum { MOST_READS_PER_TURN = 16 };

void stream_init(struct stream *stream, struct list *ended) {
    *stream = (struct stream){.fd = -1, .ended = ended};
    list_init(&stream->sends);
    list_init(&stream->receives);
    list_init(&stream->early);
}

void stream_deinit(struct stream *stream) {
    fd_close(&stream->fd);
    cipher_deinit(&stream->out);
    cipher_deinit(&stream->in);
    free(stream->writer.records);
    LIST_FOR_EACH_OF (struct stream_transfer, message, &stream->early)
        free(message);
}

static void end(struct stream *stream, struct stream_transfer *transfer, int status) {
    transfer->status = status;
    list_move(stream->ended, &transfer->link);
}

static void drop(struct stream_transfer *message) {
    list_remove(&message->link);
    free(message);
}

/* The socket stays open until the owner has reported the cause. The other side would take a closed
 * one for this node's death, and its report might come first. */
void stream_fail(struct stream *stream, int status) {
    if (stream->failure)
        return;
    stream->failure = status;
    stream->reason = error_save();
    if (stream->reader.transfer && stream->reader.is_early)
        drop(stream->reader.transfer);
    stream->reader.transfer = NULL;
    LIST_FOR_EACH_OF (struct stream_transfer, transfer, &stream->receives)
        end(stream, transfer, status);
    LIST_FOR_EACH_OF (struct stream_transfer, transfer, &stream->sends)
        end(stream, transfer, status);
}

static COLD void lose(struct stream *stream, int number) {
    stream_fail(stream, number == ENOMEM || number == ENOBUFS
                            ? ERROR_SYSTEM(number, "the daemon cannot move data between nodes")
                            : ERROR(GRADBUS_EPEER_LOST, "the data connection failed: %s",
                                    number ? strerror(number) : "it was closed"));
}

static bool is_sealed(const struct stream *stream) {
    return stream->out.kind != CIPHER_NONE;
}

/* Returns how much the socket took. */
static size_t write_parts(struct stream *stream, struct iovec *parts, size_t count) {
    size_t bytes = 0;
    for (size_t index = 0; index < count; index++)
        bytes += parts[index].iov_len;
    ssize_t sent = sendmsg(stream->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = count},
                           MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent < 0 && errno != EAGAIN && errno != EINTR)
        lose(stream, errno);
    stream->writer.is_blocked = sent < (ssize_t)bytes;
    return (size_t)MAX(sent, 0);
}

/* Both return whether the whole message has been written. */
static bool write_plain(struct stream *stream, const struct stream_transfer *send) {
    struct stream_header header = {send->tag, send->bytes};
    size_t done = stream->writer.done, of_header = MIN(done, sizeof header);
    struct iovec parts[] = {
        {(char *)&header + of_header, sizeof header - of_header},
        {send->bytes ? send->data + (done - of_header) : NULL, send->bytes - (done - of_header)}};
    stream->writer.done += write_parts(stream, parts, ARRAY_LENGTH(parts));
    return !stream->writer.is_blocked;
}

static bool append_record(struct stream *stream, const void *data, size_t bytes) {
    struct stream_writer *writer = &stream->writer;
    char *to = writer->records + writer->end;
    writer->end += bytes + CIPHER_TAG_BYTES;
    return cipher_seal(&stream->out, data, bytes, to);
}

static int seal_next(struct stream *stream, const struct stream_transfer *send) {
    struct stream_writer *writer = &stream->writer;
    struct stream_header header = {send->tag, send->bytes};
    size_t bytes = MIN(send->bytes - writer->done, (size_t)STREAM_RECORD_BYTES);
    size_t needed = sizeof header + CIPHER_TAG_BYTES + bytes + CIPHER_TAG_BYTES;
    writer->start = writer->end = 0;
    if (writer->capacity < needed) {
        free(writer->records);
        writer->records = malloc(needed);
        writer->capacity = writer->records ? needed : 0;
        if (!writer->records)
            return ERROR_NO_MEMORY();
    }
    if ((!writer->has_begun && !append_record(stream, &header, sizeof header)) ||
        (bytes && !append_record(stream, send->data + writer->done, bytes)))
        return ERROR(GRADBUS_ESYSTEM, "the daemon cannot encrypt data");
    writer->has_begun = true;
    writer->done += bytes;
    return 0;
}

static bool write_sealed(struct stream *stream, const struct stream_transfer *send) {
    struct stream_writer *writer = &stream->writer;
    int status = writer->start == writer->end ? seal_next(stream, send) : 0;
    if (status < 0) {
        stream_fail(stream, status);
        return false;
    }
    writer->start += write_parts(
        stream, &(struct iovec){writer->records + writer->start, writer->end - writer->start}, 1);
    return !writer->is_blocked && writer->done == send->bytes;
}

void stream_write(struct stream *stream) {
    stream->writer.is_blocked = false;
    while (stream->fd >= 0 && !stream->writer.is_blocked && !list_is_empty(&stream->sends)) {
        struct stream_transfer *send =
            CONTAINER_OF(stream->sends.next, struct stream_transfer, link);
        if (is_sealed(stream) ? write_sealed(stream, send) : write_plain(stream, send)) {
            stream->writer.has_begun = false;
            stream->writer.done = 0;
            end(stream, send, 0);
        }
    }
}

static struct stream_transfer *find(const struct list *transfers, uint64_t tag) {
    LIST_FOR_EACH_OF (struct stream_transfer, transfer, transfers)
        if (transfer->tag == tag)
            return transfer;
    return NULL;
}

/* The receive is among the stream's. */
static bool take_length(struct stream *stream, struct stream_transfer *receive, size_t bytes) {
    if (bytes > receive->bytes || (bytes < receive->bytes && !receive->may_be_shorter)) {
        stream_fail(stream, ERROR(GRADBUS_EPROTOCOL, "a message has %zu bytes instead of %zu",
                                  bytes, receive->bytes));
        return false;
    }
    receive->bytes = bytes;
    return true;
}

static size_t record_bytes(const struct stream *stream) {
    size_t left = stream->reader.transfer->bytes - stream->reader.done;
    return is_sealed(stream) ? MIN(left, (size_t)STREAM_RECORD_BYTES) : left;
}

/* The rest of a message that is still arriving goes straight to the receive. */
static void take_early(struct stream *stream, struct stream_transfer *receive,
                       struct stream_transfer *message) {
    struct stream_reader *reader = &stream->reader;
    bool is_whole = message != reader->transfer;
    if (!take_length(stream, receive, message->bytes))
        return;
    size_t arrived = is_whole ? message->bytes
                              : reader->done + (reader->part == READS_TAG ? record_bytes(stream)
                                                                          : reader->filled);
    if (arrived)
        memcpy(receive->data, message->data, arrived);
    drop(message);
    if (is_whole) {
        end(stream, receive, 0);
    } else {
        reader->transfer = receive;
        reader->is_early = false;
    }
}

void stream_post(struct stream *stream, struct stream_transfer *transfer) {
    list_append(transfer->is_receive ? &stream->receives : &stream->sends, &transfer->link);
    struct stream_transfer *message =
        transfer->is_receive ? find(&stream->early, transfer->tag) : NULL;
    if (message)
        take_early(stream, transfer, message);
    /* No other transfer is left in a stream that has failed. */
    if (stream->failure && !(list_is_empty(&stream->receives) && list_is_empty(&stream->sends)))
        end(stream, transfer, stream->failure);
    else if (!transfer->is_receive && !stream->writer.is_blocked)
        stream_write(stream);
}

static bool open_record(struct stream *stream, void *data, size_t bytes) {
    if (!is_sealed(stream) || cipher_open(&stream->in, data, bytes, stream->reader.head.tag))
        return true;
    memset(data, 0, bytes);
    stream_fail(stream,
                ERROR(GRADBUS_EPROTOCOL, "its data was changed, repeated or reordered on the way"));
    return false;
}

static void begin_message(struct stream *stream) {
    struct stream_reader *reader = &stream->reader;
    const struct stream_header *header = &reader->head.header;
    struct stream_transfer *transfer = find(&stream->receives, header->tag);
    reader->done = 0;
    reader->is_early = !transfer;
    if (transfer) {
        if (take_length(stream, transfer, header->bytes))
            reader->transfer = transfer;
        return;
    }
    transfer = header->bytes < SIZE_MAX / 2 ? malloc(sizeof *transfer + header->bytes) : NULL;
    if (!transfer) {
        stream_fail(stream, ERROR_NO_MEMORY());
        return;
    }
    *transfer = (struct stream_transfer){
        .tag = header->tag, .data = (char *)(transfer + 1), .bytes = header->bytes};
    list_append(&stream->early, &transfer->link);
    reader->transfer = transfer;
}

/* Returns whether that has ended a large receive. */
static bool end_part(struct stream *stream) {
    struct stream_reader *reader = &stream->reader;
    reader->filled = 0;
    if (reader->part == READS_HEADER) {
        if (open_record(stream, &reader->head.header, sizeof reader->head.header))
            begin_message(stream);
    } else if (reader->part == READS_RECORD && is_sealed(stream)) {
        reader->part = READS_TAG;
        return false;
    } else if (open_record(stream, reader->transfer->data + reader->done, record_bytes(stream))) {
        reader->done += record_bytes(stream);
    }
    struct stream_transfer *transfer = reader->transfer;
    reader->part = transfer && reader->done < transfer->bytes ? READS_RECORD : READS_HEADER;
    if (!transfer || reader->part == READS_RECORD)
        return false;
    reader->transfer = NULL;
    if (!reader->is_early)
        end(stream, transfer, 0);
    return !reader->is_early && transfer->bytes >= STREAM_RECORD_BYTES;
}

static struct iovec rest_of_part(struct stream *stream) {
    struct stream_reader *reader = &stream->reader;
    struct iovec part = {reader->head.tag, sizeof reader->head.tag};
    if (reader->part == READS_HEADER)
        part = (struct iovec){&reader->head,
                              is_sealed(stream) ? sizeof reader->head : sizeof reader->head.header};
    else if (reader->part == READS_RECORD)
        part = (struct iovec){reader->transfer->data + reader->done, record_bytes(stream)};
    return (struct iovec){(char *)part.iov_base + reader->filled, part.iov_len - reader->filled};
}

void stream_read(struct stream *stream) {
    struct stream_reader *reader = &stream->reader;
    for (int reads_left = MOST_READS_PER_TURN; !stream->failure;) {
        struct iovec parts[] = {rest_of_part(stream), {reader->ahead, sizeof reader->ahead}};
        size_t got = MIN(reader->end - reader->start, parts->iov_len);
        if (got) {
            memcpy(parts->iov_base, reader->ahead + reader->start, got);
            reader->start += got;
        } else if (reads_left--) {
            ssize_t bytes = recvmsg(stream->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2},
                                    MSG_DONTWAIT);
            if (bytes == 0 || (bytes < 0 && errno != EAGAIN && errno != EINTR))
                lose(stream, bytes ? errno : 0);
            if (bytes <= 0)
                return;
            got = MIN((size_t)bytes, parts->iov_len);
            reader->start = 0;
            reader->end = (size_t)bytes - got;
            if (reader->end < sizeof reader->ahead)
                reads_left = 0;
        } else {
            return;
        }
        reader->filled += got;
        if (got == parts->iov_len && end_part(stream))
            reads_left = 0;
    }
}
