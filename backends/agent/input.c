#include "input.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include "kernel.h"

static void flush(struct watch *watch) {
    struct input *input = (struct input *)watch;
    while (input->unsent.length) {
        ssize_t count = write(watch->fd, buffer_data(&input->unsent), input->unsent.length);
        if (count < 0 && errno == EAGAIN)
            return;
        if (count < 0) // Nobody reads it any more.
            input->closing = true;
        buffer_consume(&input->unsent, count < 0 ? input->unsent.length : (size_t)count);
    }
    if (input->closing) {
        // A connection is also open for its output, so closing this alone would tell nobody.
        shutdown(watch->fd, SHUT_WR);
        watch_close(watch);
    }
}

bool input_adopt(struct input *input, int fd) {
    return watch_start(&input->watch, fd, EPOLLOUT, flush);
}

void input_write(struct input *input, const char *data, size_t length) {
    if (input->watch.fd >= 0 && !input->closing) {
        buffer_append(&input->unsent, data, length);
        flush(&input->watch);
    }
}

void input_close(struct input *input) {
    if (input->watch.fd < 0)
        return;
    if (isatty(input->watch.fd))
        input_write(input, "\x04", 1);
    input->closing = true;
    flush(&input->watch);
}

void input_free(struct input *input) {
    watch_close(&input->watch);
    buffer_clear(&input->unsent);
}
