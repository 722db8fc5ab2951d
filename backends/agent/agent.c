#include "agent.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <time.h>

#include "kernel.h"
#include "process.h"

// Past this the agent takes no more requests until the node has caught up.
enum { MAX_UNSENT_BYTES = 4 << 20 };
// Past the first, a request above the second is told that its time is up, and not kept waiting.
enum { MAX_WAITING_BYTES = 32 << 20, SMALL_REQUEST_BYTES = 16 << 10 };

// A request whose handler said NOT_YET.
struct waiting {
    struct waiting *next;
    int64_t deadline_ms;
    struct header header;
    char fields[];
};

static int poller;
static pid_t own_host_pid;
static int64_t next_wake_ms;
static struct watch node = {.fd = -1};
static bool node_has_more;
static struct buffer received, unsent;
static struct waiting *waiting;
static size_t waiting_bytes;

int64_t monotonic_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000) + now.tv_nsec / 1000000;
}

void wake_at(int64_t when_ms) {
    if (when_ms < next_wake_ms)
        next_wake_ms = when_ms;
}

static int control(int operation, struct watch *watch) {
    struct epoll_event event = {watch->events | EPOLLET, {.ptr = watch}};
    return epoll_ctl(poller, operation, watch->fd, &event);
}

bool watch_start(struct watch *watch, int fd, uint32_t events, void (*ready)(struct watch *watch)) {
    *watch = (struct watch){fd, events, ready};
    return fcntl(fd, F_SETFL, O_NONBLOCK) == 0 && control(EPOLL_CTL_ADD, watch) == 0;
}

void watch_again(struct watch *watch) {
    control(EPOLL_CTL_MOD, watch);
}

void watch_close(struct watch *watch) {
    // A child that has not yet executed shares the file, so closing alone may not unwatch it.
    if (watch->fd >= 0)
        control(EPOLL_CTL_DEL, watch);
    close_keeping_errno(&watch->fd);
}

void put_hello(struct buffer *reply, pid_t host_pid) {
    put_number(reply, WIRE_VERSION);
    put_number(reply, host_pid);
}

static int handle_hello(struct reader *request, struct buffer *reply) {
    (void)request;
    put_hello(reply, own_host_pid);
    return 0;
}

// The kernel kills every other process of the sandbox when its pid 1 exits.
static int handle_exit(struct reader *request, struct buffer *reply) {
    (void)request, (void)reply;
    hasten_everything();
    _exit(EXIT_SUCCESS);
}

// In the order of protocol.py's `Verb`. New verbs go last.
static handler *const HANDLERS[] = {
    handle_hello,       handle_exit,        handle_spawn,          handle_wait,
    handle_signal,      handle_read_output, handle_write_file,     handle_read_file,
    handle_list_folder, handle_write_input, handle_resize,         handle_release,
    handle_stat,        handle_make_entry,  handle_set_attributes, handle_run_in_shell,
    handle_connect,     handle_pause,       handle_resume,         handle_await_dsnap,
    handle_answer_dsnap, handle_rest,       handle_clear,          handle_call,
    handle_plan,
};

// Returns false if the request must wait.
static bool answer(const struct header *header, const char *fields, bool overdue) {
    struct reader request = {fields, fields + header->length, false};
    struct buffer reply = {0};
    bool known = header->code < sizeof HANDLERS / sizeof *HANDLERS;
    int result = known ? HANDLERS[header->code](&request, &reply) : ENOSYS;
    if (result == NOT_YET && overdue)
        result = ETIME;
    if (result != NOT_YET)
        put_frame(&unsent, header->id, result, &reply);
    buffer_clear(&reply);
    return result != NOT_YET;
}

static void forget(struct waiting **link) {
    struct waiting *request = *link;
    *link = request->next;
    waiting_bytes -= sizeof *request + request->header.length;
    free(request);
}

static void postpone(const struct header *header, const char *fields) {
    struct waiting *request = allocate(sizeof *request + header->length), **link = &waiting;
    request->deadline_ms = header->wait_ms ? monotonic_ms() + header->wait_ms : INT64_MAX;
    request->header = *header;
    memcpy(request->fields, fields, header->length);
    waiting_bytes += sizeof *request + header->length;
    while (*link)
        link = &(*link)->next;
    *link = request;
}

// Returns whether any was answered.
static bool answer_waiting(void) {
    size_t unsent_before = unsent.length;
    int64_t now_ms = monotonic_ms();
    for (struct waiting **link = &waiting; *link && unsent.length < MAX_UNSENT_BYTES;) {
        if (answer(&(*link)->header, (*link)->fields, now_ms >= (*link)->deadline_ms)) {
            forget(link);
        } else {
            wake_at((*link)->deadline_ms);
            link = &(*link)->next;
        }
    }
    return unsent.length > unsent_before;
}

static void disconnect(void) {
    watch_close(&node);
    continue_processes();
    node_has_more = false;
    buffer_clear(&received);
    buffer_clear(&unsent);
    while (waiting)
        forget(&waiting);
}

static void receive(void) {
    char chunk[64 << 10];
    ssize_t count = read(node.fd, chunk, sizeof chunk);
    if (count > 0)
        buffer_append(&received, chunk, count);
    else if (count < 0 && errno == EAGAIN)
        node_has_more = false;
    else
        disconnect();
}

static void answer_received(void) {
    while (unsent.length < MAX_UNSENT_BYTES) {
        struct header header = {0};
        if (received.length >= sizeof header)
            memcpy(&header, buffer_data(&received), sizeof header);
        if (header.length > MAX_FRAME_BYTES) {
            disconnect();
        } else if (received.length >= sizeof header + header.length) {
            const char *fields = buffer_data(&received) + sizeof header;
            bool no_room = waiting_bytes > MAX_WAITING_BYTES && header.length > SMALL_REQUEST_BYTES;
            if (!answer(&header, fields, no_room))
                postpone(&header, fields);
            buffer_consume(&received, sizeof header + header.length);
        } else if (node_has_more) {
            receive();
        } else {
            return;
        }
    }
}

static void send_replies(void) {
    if (!unsent.length)
        return;
    bool was_full = unsent.length >= MAX_UNSENT_BYTES;
    ssize_t count = send(node.fd, buffer_data(&unsent), unsent.length, MSG_NOSIGNAL);
    if (count < 0 && errno != EAGAIN) {
        disconnect();
        return;
    }
    buffer_consume(&unsent, count < 0 ? 0 : count);
    if (was_full && unsent.length < MAX_UNSENT_BYTES)
        wake_at(0); // Requests may have been left for want of room.
    uint32_t events = EPOLLIN | (unsent.length ? EPOLLOUT : 0);
    if (unsent.length || events != node.events) {
        node.events = events;
        watch_again(&node);
    }
}

static void on_node(struct watch *watch) {
    (void)watch;
    node_has_more = true;
}

static void adopt(int connection) {
    disconnect();
    if (!watch_start(&node, connection, EPOLLIN, on_node))
        disconnect();
}

// A new connection is the node's next daemon, so it replaces the old one.
static void on_listener(struct watch *watch) {
    for (int connection; (connection = accept4(watch->fd, NULL, NULL, SOCK_CLOEXEC)) >= 0;)
        adopt(connection);
}

static void on_child(struct watch *watch) {
    struct signalfd_siginfo signals[4];
    while (read(watch->fd, signals, sizeof signals) == sizeof signals) {}
    reap_children();
}

void run_agent(int listener, int connection, pid_t host_pid) {
    own_host_pid = host_pid;
    sigset_t child_signal;
    sigemptyset(&child_signal);
    sigaddset(&child_signal, SIGCHLD);
    sigprocmask(SIG_SETMASK, &child_signal, NULL);
    static struct watch accepting, children;
    poller = epoll_create1(EPOLL_CLOEXEC);
    if (!watch_start(&accepting, listener, EPOLLIN, on_listener) ||
        !watch_start(&children, signalfd(-1, &child_signal, SFD_CLOEXEC), EPOLLIN, on_child))
        _exit(EXIT_FAILURE);
    adopt(connection);

    for (;;) {
        enum { BATCH = 64, LONGEST_SLEEP_MS = 1 << 30 };
        struct epoll_event ready[BATCH];
        int64_t sleep_ms = next_wake_ms - monotonic_ms();
        sleep_ms = sleep_ms < 0 ? 0 : sleep_ms > LONGEST_SLEEP_MS ? LONGEST_SLEEP_MS : sleep_ms;
        int count = epoll_wait(poller, ready, BATCH, sleep_ms);
        next_wake_ms = INT64_MAX;
        for (int i = 0; i < count; i++) {
            struct watch *watch = ready[i].data.ptr;
            if (watch->fd >= 0)
                watch->ready(watch);
        }
        // No new request may pass one that has waited for the same thing.
        if (node_has_more || received.length)
            answer_waiting();
        answer_received();
        advance_processes();
        // An answer may have started a command, which has deadlines of its own.
        if (answer_waiting())
            wake_at(0);
        send_replies();
    }
}
