#include "output.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

#include "kernel.h"

enum { READ_BYTES = 64 << 10 };
// A reader that has begun may be slow, as a pager is.
enum { READER_PATIENCE_MS = 10 * 60 * 1000 };
// More than a terminal can hold unread.
enum { TERMINAL_BYTES = 256 << 10 };

static size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

static void copy_to_sink(struct sink *sink, const char *data, size_t length) {
    if (sink->fd < 0 || sink->error || sink->written_bytes > sink->limit_bytes)
        return;
    bool ok = write_all(sink->fd, data, smaller(length, sink->limit_bytes - sink->written_bytes));
    sink->written_bytes += length;
    if (ok && sink->written_bytes > sink->limit_bytes)
        ok = dprintf(sink->fd, "\n[dsec: this file stops at its limit of %" PRId64 " bytes]\n",
                     sink->limit_bytes) > 0;
    if (!ok)
        sink->error = errno;
}

static void keep(struct output *output, const char *data, size_t length) {
    copy_to_sink(output->sink, data, length);
    output->total += length;
    size_t for_head = smaller(length, output->head_limit - output->head.length);
    buffer_append(&output->head, data, for_head);
    buffer_append(&output->tail, data + for_head, length - for_head);
    if (output->tail.length > output->tail_limit)
        buffer_consume(&output->tail, output->tail.length - output->tail_limit);
}

// Returns how much was read. At the end of the pipe it closes it.
static size_t take_in(struct output *output, size_t most) {
    char chunk[READ_BYTES];
    ssize_t count = read(output->watch.fd, chunk, smaller(most, sizeof chunk));
    if (count == 0 || (count < 0 && errno != EAGAIN))
        watch_close(&output->watch);
    struct output *keeper = output->delegate ? output->delegate : output;
    if (count > 0 && !keeper->ended)
        keep(keeper, chunk, count);
    return count > 0 ? count : 0;
}

// How much can be taken in without dropping what the reader has not had.
static size_t room(const struct output *output) {
    if (!output->patience_ms || output->ended)
        return READ_BYTES;
    uint64_t safe = output->acknowledged > output->head_limit ? output->acknowledged
                                                              : output->head_limit;
    safe += output->tail_limit;
    return safe > output->total ? smaller(safe - output->total, READ_BYTES) : 0;
}

// One read a turn, so that no stream holds up another, or overtakes it.
static void on_ready(struct watch *watch) {
    struct output *output = (struct output *)watch;
    if (!room(output)) {
        if (!output->stalled_since_ms)
            output->stalled_since_ms = running_ms();
    } else if (take_in(output, room(output))) {
        watch_again(watch);
    }
}

static void resume(struct output *output) {
    if (output->stalled_since_ms && room(output)) {
        output->stalled_since_ms = 0;
        watch_again(&output->watch);
    }
}

void output_acknowledge(struct output *output, int64_t offset) {
    if (offset < 0)
        output->patience_ms = 0;
    else if (output->patience_ms < READER_PATIENCE_MS)
        output->patience_ms = READER_PATIENCE_MS;
    if (offset > 0 && (uint64_t)offset > output->acknowledged)
        output->acknowledged = smaller(offset, output->total);
    resume(output);
}

void output_advance(struct output *output, int64_t now_ms) {
    if (!output->stalled_since_ms)
        return;
    if (now_ms - output->stalled_since_ms >= output->patience_ms)
        output_acknowledge(output, -1);
    else
        wake_after_running(output->stalled_since_ms + output->patience_ms);
}

bool output_adopt(struct output *output, int fd) {
    return watch_start(&output->watch, fd, EPOLLIN, on_ready);
}

// A pipe of one packet holds one write, and the loop is told of pipes in the order that they
// filled. So a second write waits until the first is read, and none can pass another.
int output_open(struct output *output, bool in_order) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC | (in_order ? O_DIRECT : 0)) < 0)
        return -1;
    scoped_fd writer = ends[1];
    if (in_order)
        fcntl(writer, F_SETPIPE_SZ, 1);
    return output_adopt(output, ends[0]) ? take_fd(&writer) : -1;
}

void output_drain(struct output *output) {
    // No more than is there now, since a background process may never stop writing.
    int left = 0;
    if (output->watch.fd >= 0 && isatty(output->watch.fd))
        left = TERMINAL_BYTES;
    else if (output->watch.fd >= 0)
        ioctl(output->watch.fd, FIONREAD, &left);
    // What is in the pipe has been written, so it is kept even if the reader is behind.
    if (output->patience_ms)
        output->tail_limit += left;
    for (size_t count; left > 0 && (count = take_in(output, left));)
        left -= count;
}

void output_end(struct output *output) {
    output_drain(output);
    output->ended = true;
    resume(output);
}

bool output_read(const struct output *output, uint64_t offset, size_t most, struct buffer *reply) {
    if (offset >= output->total && !output->ended)
        return false;
    const struct buffer *part = offset < output->head.length ? &output->head : &output->tail;
    uint64_t part_offset = part == &output->head ? 0 : output->total - output->tail.length;
    offset = offset < part_offset ? part_offset : smaller(offset, output->total);
    size_t length = smaller(part->length - (offset - part_offset), most);
    put_number(reply, offset);
    put_text(reply, buffer_data(part) + (offset - part_offset), length);
    put_number(reply, output->ended && offset + length == output->total);
    return true;
}

void output_free(struct output *output) {
    watch_close(&output->watch);
    buffer_clear(&output->head);
    buffer_clear(&output->tail);
}
