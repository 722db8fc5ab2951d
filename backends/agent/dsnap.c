// `dsnap` inside a sandbox that may ask for its own snapshot, and the agent's end of its socket.
// All that can be sent is a name. The answer is an exit code, as one byte, and a text to print.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "agent.h"
#include "kernel.h"

enum { MAX_NAME_BYTES = 1024, MAX_ANSWER_BYTES = 64 << 10, EXIT_USAGE = 2 };

static const struct sockaddr_un ADDRESS = {AF_UNIX, "/run/dsec/dsnap.sock"};

// One caller is served at a time. The others wait in the listener's backlog.
static struct watch listener = {.fd = -1}, caller = {.fd = -1};
static int64_t serial;

// Waiting requests are tried again after every event.
static void on_event(struct watch *watch) {
    (void)watch;
}

static int listen_for_callers(void) {
    scoped_fd fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (const struct sockaddr *)&ADDRESS, sizeof ADDRESS) < 0 ||
        chmod(ADDRESS.sun_path, 0666) < 0 || listen(fd, 16) < 0)
        return -1;
    return watch_start(&listener, take_fd(&fd), EPOLLIN, on_event) ? 0 : -1;
}

// The socket exists only from the first of these requests on. It answers with the caller's number
// and name, and with the same again until that caller has had its answer.
int handle_await_dsnap(struct reader *request, struct buffer *reply) {
    (void)request;
    if (listener.fd < 0 && listen_for_callers() < 0)
        return errno;
    for (;; watch_close(&caller)) {
        if (caller.fd < 0) {
            int fd = accept4(listener.fd, NULL, NULL, SOCK_CLOEXEC);
            if (fd < 0)
                return NOT_YET;
            serial++;
            if (!watch_start(&caller, fd, EPOLLIN, on_event))
                continue;
        }
        char name[MAX_NAME_BYTES + 1];
        ssize_t length = recv(caller.fd, name, sizeof name, MSG_PEEK);
        if (length < 0 && errno == EAGAIN)
            return NOT_YET;
        if (length > 0) {
            put_number(reply, serial);
            put_text(reply, name, length);
            return 0;
        }
    }
}

int handle_answer_dsnap(struct reader *request, struct buffer *reply) {
    (void)reply;
    int64_t answered = read_number(request);
    struct text answer = read_text(request);
    if (request->bad)
        return EPROTO;
    if (answered == serial && caller.fd >= 0) {
        // Closing with the name unread would reset the connection.
        recv(caller.fd, NULL, 0, 0);
        send(caller.fd, answer.data, answer.length, MSG_NOSIGNAL);
        watch_close(&caller);
    }
    return 0;
}

int run_dsnap(int argc, char **argv) {
    if (argc != 4 || strcmp(argv[1], "pack") || strcmp(argv[2], "self") || !*argv[3] ||
        *argv[3] == '-') {
        fputs("Usage: dsnap pack self NAME\n\n"
              "Packs this sandbox's files as the snapshot NAME. It can ask for nothing else.\n",
              stderr);
        return EXIT_USAGE;
    }
    static char answer[MAX_ANSWER_BYTES];
    ssize_t length = -1;
    int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    if (connect(fd, (const struct sockaddr *)&ADDRESS, sizeof ADDRESS) == 0 &&
        send(fd, argv[3], strnlen(argv[3], MAX_NAME_BYTES + 1), MSG_NOSIGNAL) > 0)
        length = recv(fd, answer, sizeof answer, 0);
    if (length <= 0) {
        fprintf(stderr, "dsnap: can't reach the node: %s\n", strerror(length ? errno : EPIPE));
        return EXIT_FAILURE;
    }
    write_all(answer[0] ? STDERR_FILENO : STDOUT_FILENO, answer + 1, length - 1);
    return answer[0];
}
