/* Whole messages over a byte stream. Any change to the framing needs a new protocol version.
 *
 *     message:     | "shmt.msg" | length | chunk | + | chunk | + | ... | last chunk | + |
 *     abandoned:   | "shmt.msg" | length | chunk | + | part of a chunk, padding | ! |
 *     close frame: | "shmt.bye" | 0      |
 *
 * The header is 16 bytes, and its length is little-endian. Every chunk but the last has 64 KiB, and
 * an empty message has one empty chunk. A one-byte marker follows each chunk.
 *
 * Bytes that a socket has accepted cannot be taken back, and the markers are what lets a send time
 * out all the same. A message counts as sent once its last `+` is written. To abandon it before
 * then, the sender pads the current chunk and ends it with `!`, and the receiver drops what it has.
 * The socket is usually full at that moment, so the padding is written by the next send or the
 * close.
 *
 * End of file looks the same after a close and after a death, so a clean close sends the close
 * frame first. On TCP, closing also waits until the peer's host has acknowledged every message,
 * because a reset would discard those that are still queued.
 */
#include "stream.h"

#include <endian.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "../parts.h"
#include "../wait.h"
#include "tcp.h"

#define CHUNK_BYTES (64 * 1024)
#define BUFFER_BYTES (8 * 1024)
/* We read ahead by a marker and the next header, and never by a whole message. An unreceived
 * message thus stays in the kernel, which resets the connection if this process dies, and that
 * tells the sender of the loss. */
#define READ_AHEAD_BYTES (1 + sizeof(header))
#define MAX_VECTORS 256
/* How long a close waits for buffer space when only the close frame is left to send. */
#define CLOSE_FRAME_TIME (250 * SHMT_MILLISECOND)

typedef struct {
    char kind[8];
    uint64_t length;
} header;

static const header MESSAGE = {{'s', 'h', 'm', 't', '.', 'm', 's', 'g'}, 0};
static const header CLOSE_FRAME = {{'s', 'h', 'm', 't', '.', 'b', 'y', 'e'}, 0};
static const char OK_MARKER = '+', ABORT_MARKER = '!';
static char padding[CHUNK_BYTES];

typedef struct {
    shmt_channel channel;
    bool tcp;
    atomic_bool silent; /* the peer's host has stopped answering */
    _Atomic int64_t next_silence_check;

    struct {
        header header;
        uint64_t written, end;  /* positions in the current message, with its framing */
        bool abandoned;         /* the padding and the abort marker are still to be written */
        bool any_committed;     /* at least one whole message has been written */
        uint64_t since_commit;  /* bytes written after the last whole message */
        int64_t close_deadline; /* set once closing has begun */
        size_t close_written;   /* bytes of the close frame */
    } out;

    /* Guards `in`, which a sender also reads to learn why the peer is gone. It is never held across
     * a wait. */
    pthread_mutex_t in_lock;
    struct {
        char *bytes;
        size_t size, start, end;
        uint64_t chunk_left;
        bool reset, discarded; /* the input ended in an error; closing dropped some of it */
        atomic_bool eof;
        _Atomic shmt_status final_status; /* unless SHMT_OK, the result of every receive */
    } in;
} stream;

static bool is_transient(int error) {
    return error == EAGAIN || error == EINTR || error == ENOBUFS || error == ENOMEM;
}

static void record_error(stream *self, int error) {
    if (error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH)
        atomic_store(&self->silent, true);
}

static shmt_status disconnect_status(stream *self) {
    return atomic_load(&self->silent) ? SHMT_PEER_SILENT : SHMT_PEER_DIED;
}

/* Receiving. */

static size_t buffered(const stream *self) { return self->in.end - self->in.start; }

/* Reads up to `wanted` bytes into `target`, and then fills the buffer until it holds `ahead` bytes.
 * Returns the total read, which is 0 if nothing has arrived or at end of file. */
static size_t read_socket(stream *self, char *target, size_t wanted, size_t ahead) {
    if (self->in.eof) return 0;
    memmove(self->in.bytes, self->in.bytes + self->in.start, buffered(self));
    self->in.end -= self->in.start;
    self->in.start = 0;

    struct iovec vectors[] = {{target, wanted},
                              {self->in.bytes + self->in.end, ahead - self->in.end}};
    struct msghdr message = {.msg_iov = vectors, .msg_iovlen = 2};
    ssize_t count = recvmsg(self->channel.socket, &message, MSG_DONTWAIT);
    if (count > 0) {
        self->in.end += (size_t)count - shmt_min((size_t)count, wanted);
        return (size_t)count;
    }
    if (count < 0 && is_transient(errno)) return 0;
    if (count < 0) record_error(self, errno);
    self->in.reset = count < 0;
    self->in.eof = true;
    return 0;
}

static shmt_status again_or_eof(stream *self) {
    return self->in.eof ? disconnect_status(self) : SHMT_AGAIN;
}

static shmt_status set_final_status(stream *self, shmt_status final_status) {
    self->in.final_status = final_status;
    return final_status;
}

static shmt_status mark_corrupt(stream *self) {
    shutdown(self->channel.socket, SHUT_RDWR);
    return set_final_status(self, SHMT_CORRUPT);
}

static shmt_status read_header(stream *self) {
    if (self->in.final_status != SHMT_OK) return self->in.final_status;
    header next;
    while (buffered(self) < sizeof next)
        if (!read_socket(self, NULL, 0, sizeof next)) return again_or_eof(self);
    memcpy(&next, self->in.bytes + self->in.start, sizeof next);
    self->in.start += sizeof next;

    if (!memcmp(&next, &CLOSE_FRAME, sizeof next)) return set_final_status(self, SHMT_PEER_CLOSED);
    uint64_t length = le64toh(next.length);
    if (memcmp(next.kind, MESSAGE.kind, sizeof next.kind) ||
        length > self->channel.max_message_bytes)
        return mark_corrupt(self);
    self->channel.incoming.length = length;
    self->in.chunk_left = shmt_min(length, CHUNK_BYTES);
    return SHMT_OK;
}

static shmt_status read_payload(stream *self, char *buffer) {
    uint64_t length = self->channel.incoming.length, *received = &self->channel.incoming.received;
    uint64_t pause_at = *received + shmt_step(&self->channel, SHMT_BYTES_PER_CALL);
    while (*received < pause_at) {
        while (self->in.chunk_left) {
            size_t count = shmt_min(buffered(self), self->in.chunk_left);
            if (count) {
                memcpy(buffer + *received, self->in.bytes + self->in.start, count);
                self->in.start += count;
            } else {
                count =
                    read_socket(self, buffer + *received, self->in.chunk_left, READ_AHEAD_BYTES);
                if (!count) return again_or_eof(self);
                count = shmt_min(count, self->in.chunk_left);
            }
            *received += count;
            self->in.chunk_left -= count;
        }
        if (!buffered(self) && !read_socket(self, NULL, 0, READ_AHEAD_BYTES))
            return again_or_eof(self);
        char marker = self->in.bytes[self->in.start++];
        if (marker == ABORT_MARKER) return SHMT_ABANDONED;
        if (marker != OK_MARKER) return mark_corrupt(self);
        if (*received == length) return SHMT_OK;
        self->in.chunk_left = shmt_min(length - *received, CHUNK_BYTES);
    }
    return SHMT_AGAIN;
}

static bool got_close_frame(const stream *self) {
    return self->in.final_status == SHMT_PEER_CLOSED ||
           (buffered(self) >= sizeof CLOSE_FRAME &&
            !memcmp(self->in.bytes + self->in.end - sizeof CLOSE_FRAME, &CLOSE_FRAME,
                    sizeof CLOSE_FRAME));
}

/* Returns whether the peer closed or died. A close frame would lie behind messages that have not
 * been received yet, so this buffers all the remaining input and discards none. */
static shmt_status drain_to_eof(stream *self) {
    pthread_mutex_lock(&self->in_lock);
    do {
        if (buffered(self) == self->in.size) {
            char *larger = realloc(self->in.bytes, 2 * self->in.size);
            if (!larger) break;
            self->in.bytes = larger;
            self->in.size *= 2;
        }
    } while (read_socket(self, NULL, 0, self->in.size));
    shmt_status status = self->in.final_status;
    if (status == SHMT_OK)
        status = got_close_frame(self) ? SHMT_PEER_CLOSED : disconnect_status(self);
    pthread_mutex_unlock(&self->in_lock);
    return status;
}

static shmt_status stream_begin_receiving(shmt_channel *channel) {
    stream *self = (stream *)channel;
    pthread_mutex_lock(&self->in_lock);
    shmt_status status = read_header(self);
    pthread_mutex_unlock(&self->in_lock);
    return status;
}

static shmt_status stream_receive(shmt_channel *channel, char *buffer) {
    stream *self = (stream *)channel;
    pthread_mutex_lock(&self->in_lock);
    shmt_status status = read_payload(self, buffer);
    pthread_mutex_unlock(&self->in_lock);
    return status;
}

/* Sending. */

/* Returns the size of a message with its header and markers. */
static uint64_t wire_bytes(uint64_t length) {
    return sizeof(header) + length + (length ? (length + CHUNK_BYTES - 1) / CHUNK_BYTES : 1);
}

static uint64_t chunks_before(uint64_t position) {
    return position < sizeof(header) ? 0 : (position - sizeof(header)) / (CHUNK_BYTES + 1);
}

/* Returns the position of the marker that ends the chunk at this position. */
static uint64_t next_marker(const stream *self, uint64_t position) {
    uint64_t after_full_chunk = sizeof(header) + (chunks_before(position) + 1) * (CHUNK_BYTES + 1);
    return shmt_min(after_full_chunk, self->out.end) - 1;
}

/* Lists the pieces of the framed message from `out.written` to `end`, and returns their number. */
static size_t fill_vectors(stream *self, const shmt_part *parts, uint64_t end,
                           struct iovec *vectors) {
    uint64_t position = self->out.written;
    size_t count = 0;
    if (position < sizeof(header)) {
        vectors[count++] =
            (struct iovec){(char *)&self->out.header + position, sizeof(header) - position};
        position = sizeof(header);
    }
    shmt_cursor source = {parts, position - sizeof(header) - chunks_before(position)};
    while (position < end && count < MAX_VECTORS) {
        uint64_t to_marker = next_marker(self, position) - position;
        shmt_part piece = {self->out.abandoned ? &ABORT_MARKER : &OK_MARKER, 1};
        if (to_marker)
            piece = self->out.abandoned ? (shmt_part){padding, to_marker}
                                        : shmt_cursor_take(&source, to_marker);
        vectors[count++] = (struct iovec){(void *)piece.data, piece.length};
        position += piece.length;
    }
    return count;
}

static shmt_status write_socket(stream *self, struct iovec *vectors, size_t count,
                                size_t *written) {
    struct msghdr message = {.msg_iov = vectors, .msg_iovlen = count};
    ssize_t result = sendmsg(self->channel.socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (result >= 0) {
        *written = (size_t)result;
        self->out.since_commit += *written;
        self->channel.bytes_out += *written;
        return SHMT_OK;
    }
    if (is_transient(errno)) return SHMT_AGAIN;
    if (errno == EFAULT) return SHMT_SYSTEM_ERROR;
    record_error(self, errno);
    return drain_to_eof(self);
}

static shmt_status write_message(stream *self, const shmt_part *parts) {
    uint64_t pause_at = self->out.written + shmt_step(&self->channel, SHMT_BYTES_PER_CALL);
    bool defer_commit = self->channel.commit != SHMT_COMMIT_NOW && !self->out.abandoned;
    /* To defer the commit, hold back the last marker. */
    uint64_t end = self->out.end - defer_commit;
    while (self->out.written < end) {
        if (self->out.written >= pause_at) return SHMT_AGAIN;
        struct iovec vectors[MAX_VECTORS];
        size_t count = fill_vectors(self, parts, shmt_min(end, pause_at), vectors), written = 0;
        shmt_status status = write_socket(self, vectors, count, &written);
        if (status != SHMT_OK) return status;
        self->out.written += written;
    }
    if (defer_commit) {
        self->channel.commit = SHMT_COMMIT_READY;
        return SHMT_AGAIN;
    }
    self->out.written = 0;
    self->out.abandoned = false;
    return SHMT_OK;
}

static shmt_status write_abort(stream *self) {
    return self->out.abandoned ? write_message(self, NULL) : SHMT_OK;
}

static shmt_status stream_send(shmt_channel *channel, const shmt_part *parts, uint64_t length) {
    stream *self = (stream *)channel;
    /* After the peer has gone, TCP would still accept one more write, and drop it. */
    if (self->in.eof || self->in.final_status != SHMT_OK) return drain_to_eof(self);
    shmt_status status = write_abort(self);
    if (status != SHMT_OK) return status;
    if (!self->out.written) {
        self->out.header = MESSAGE;
        self->out.header.length = htole64(length);
        self->out.end = wire_bytes(length);
    }
    status = write_message(self, parts);
    if (status == SHMT_OK) {
        self->out.any_committed = true;
        self->out.since_commit = 0;
    }
    return status;
}

static void stream_abandon(shmt_channel *channel) {
    stream *self = (stream *)channel;
    if (!self->out.written) return;
    self->out.end = next_marker(self, self->out.written) + 1;
    self->out.abandoned = true;
}

/* Waiting. */

static bool stream_ready(shmt_channel *channel, unsigned interest) {
    stream *self = (stream *)channel;
    if (interest != SHMT_READABLE) return false;
    pthread_mutex_lock(&self->in_lock);
    bool ready = self->in.eof || self->in.final_status != SHMT_OK ||
                 buffered(self) >= (channel->incoming.begun ? 1 : sizeof(header));
    pthread_mutex_unlock(&self->in_lock);
    return ready;
}

static bool stream_peer_is_gone(shmt_channel *channel) {
    stream *self = (stream *)channel;
    int64_t now = shmt_now();
    if (self->tcp && now >= atomic_load(&self->next_silence_check)) {
        atomic_store(&self->next_silence_check, now + SHMT_SECOND / 2);
        if (shmt_tcp_is_silent(channel->socket)) atomic_store(&self->silent, true);
    }
    return atomic_load(&self->silent);
}

static bool stream_wait(shmt_channel *channel, unsigned interest, int64_t until, bool idle) {
    (void)idle;
    if (stream_ready(channel, interest)) return true;
    int64_t left = until - shmt_now();
    struct timespec timeout =
        shmt_timespec(left < 0 ? 0 : (int64_t)shmt_min((uint64_t)left, SHMT_CHECK_INTERVAL));
    struct pollfd socket = {channel->socket, interest == SHMT_READABLE ? POLLIN : POLLOUT, 0};
    int count = ppoll(&socket, 1, &timeout, NULL);
    if (count <= 0 && stream_peer_is_gone(channel)) shutdown(channel->socket, SHUT_RDWR);
    return count >= 0;
}

static uint32_t stream_request_wakeup(shmt_channel *channel, unsigned interests) {
    (void)channel;
    return (interests & SHMT_READABLE ? EPOLLIN : 0) | (interests & SHMT_WRITABLE ? EPOLLOUT : 0);
}

/* Opening and closing. */

/* Makes space for the close frame in a socket whose send buffer is full. */
static void grow_send_buffer(stream *self) {
    int socket = self->channel.socket, size;
    if (self->tcp)
        shmt_tcp_release_reserve(socket);
    else if (!getsockopt(socket, SOL_SOCKET, SO_SNDBUF, &size, &(socklen_t){sizeof size}))
        setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &size, sizeof size); /* the kernel doubles it */
}

/* Unread input would turn our close into a reset, and would block a peer that is also closing. The
 * last bytes are kept, in case they are the peer's close frame. */
static void discard_input(stream *self) {
    size_t count = 1;
    for (uint64_t total = 0; count && total < SHMT_BYTES_PER_CALL; total += count) {
        self->in.start = self->in.end - shmt_min(buffered(self), sizeof CLOSE_FRAME);
        count = read_socket(self, NULL, 0, self->in.size);
        self->in.discarded |= count != 0;
    }
}

static shmt_status write_close_frame(stream *self) {
    shmt_status status = write_abort(self);
    while (status == SHMT_OK && self->out.close_written < sizeof CLOSE_FRAME) {
        size_t done = self->out.close_written, written = 0;
        struct iovec rest = {(char *)&CLOSE_FRAME + done, sizeof CLOSE_FRAME - done};
        status = write_socket(self, &rest, 1, &written);
        self->out.close_written += written;
    }
    return status;
}

/* Returns whether the peer's host has yet to acknowledge some byte of a whole message. */
static bool has_unacked(stream *self) {
    return self->tcp && self->out.any_committed &&
           shmt_tcp_unacked(self->channel.socket) > self->out.since_commit;
}

/* Closes without a close frame. The peer learns that its messages were left unread only from a
 * reset, so force one if any were discarded. */
static shmt_status finish_failed(stream *self) {
    struct linger reset = {.l_onoff = 1};
    if (self->in.discarded)
        setsockopt(self->channel.socket, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    else if (!self->channel.incoming.begun)
        read_header(self); /* consume the peer's close frame, which is not an unread message */
    return SHMT_OK;
}

/* Called repeatedly until it stops returning SHMT_AGAIN. It waits for whole messages to be
 * acknowledged for as long as the caller likes, but for the close frame only CLOSE_FRAME_TIME. */
static shmt_status stream_finish(shmt_channel *channel, bool last_try) {
    stream *self = (stream *)channel;
    if (channel->failed && !has_unacked(self)) return finish_failed(self);
    if (!self->out.close_deadline) {
        stream_abandon(channel);
        grow_send_buffer(self);
    }
    discard_input(self);
    shmt_status close_status = channel->failed ? SHMT_OK : write_close_frame(self);
    if (self->tcp && close_status == SHMT_OK) shmt_tcp_end_output(channel->socket);
    bool unacked = has_unacked(self);
    if (unacked || !self->out.close_deadline)
        self->out.close_deadline = shmt_now() + CLOSE_FRAME_TIME;

    if (got_close_frame(self)) return SHMT_OK;
    if (self->in.eof || stream_peer_is_gone(channel)) {
        bool unread = unacked || (self->in.reset && self->out.any_committed);
        return unread ? disconnect_status(self) : SHMT_OK;
    }
    if (unacked) return SHMT_AGAIN;
    if (channel->failed) return finish_failed(self);
    bool stuck = close_status == SHMT_AGAIN || (self->tcp && shmt_tcp_has_unsent(channel->socket));
    return stuck && !last_try && shmt_now() < self->out.close_deadline ? SHMT_AGAIN : SHMT_OK;
}

static void stream_release(shmt_channel *channel) { free(((stream *)channel)->in.bytes); }

static const shmt_channel_ops stream_ops = {
    .send = stream_send,
    .abandon = stream_abandon,
    .begin_receiving = stream_begin_receiving,
    .receive = stream_receive,
    .ready = stream_ready,
    .spin = stream_ready,
    .wait = stream_wait,
    .request_wakeup = stream_request_wakeup,
    .peer_is_gone = stream_peer_is_gone,
    .finish = stream_finish,
    .release = stream_release,
};

shmt_channel *shmt_stream_open(int socket, bool tcp, uint64_t max_message_bytes) {
    stream *self = calloc(1, sizeof *self);
    if (!self || !(self->in.bytes = malloc(BUFFER_BYTES))) {
        free(self);
        return NULL;
    }
    self->tcp = tcp;
    self->in.size = BUFFER_BYTES;
    pthread_mutex_init(&self->in_lock, NULL);
    shmt_channel_init(&self->channel, &stream_ops, socket, max_message_bytes);
    return &self->channel;
}
