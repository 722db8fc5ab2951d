#include "output.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/ioctl.h>

#include "kernel.h"

enum { READ_BYTES = 64 << 10 };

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
    if (count > 0 && !output->ended)
        keep(output, chunk, count);
    return count > 0 ? count : 0;
}

// One read a turn, so that no stream holds up another, or overtakes it.
static void on_ready(struct watch *watch) {
    if (take_in((struct output *)watch, READ_BYTES))
        watch_again(watch);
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
    return watch_start(&output->watch, ends[0], on_ready) ? take_fd(&writer) : -1;
}

void output_end(struct output *output) {
    int left = 0;
    if (output->watch.fd >= 0)
        ioctl(output->watch.fd, FIONREAD, &left);
    for (size_t count; left > 0 && (count = take_in(output, left));)
        left -= count;
    output->ended = true;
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
