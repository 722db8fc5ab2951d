// The agent in a virtual machine. This process starts it as pid 1 of a namespace, and carries its
// frames over the one line to the host.
//
// A serial line has no connections, so the host marks each new one: ESCAPE, RESET and a greeting,
// which is sent back before any reply. Elsewhere it writes ESCAPE as ESCAPE, LITERAL.
#include <glob.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <linux/vm_sockets.h>

#include "agent.h"
#include "kernel.h"
#include "plan.h"

enum { ESCAPE = 0xDB, LITERAL = 0, RESET = 1, GREETING_BYTES = 16 };
enum { VSOCK_PORT = 1024, CHUNK_BYTES = 64 << 10, RETRY_US = 10000 };

static const char PORT_NAME[] = "org.dsec.agent\n";
static const struct sockaddr_un ADDRESS = {AF_UNIX, "/dev/.dsec-agent"};

bool is_guest;

// `door` is the agent's socket, which no longer has a name that a command could find.
static int host = -1, agent = -1, door;
static pthread_t replying;
static atomic_bool is_hanging_up;
// Something has been sent to the agent, so the next connection of the host's needs a new one to it.
static bool is_used;

static _Noreturn void die(const char *what) {
    fprintf(stderr, "dsec-agent: can't %s: %s\n", what, strerror(errno));
    _exit(EXIT_FAILURE);
}

static void run_first_plan(const char *path) {
    struct stat status;
    scoped_fd file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0 || fstat(file, &status) < 0)
        die("open the first plan");
    char *plan = allocate(status.st_size);
    struct text failed = {"read the first plan", 0};
    if (!read_exactly(file, plan, status.st_size) ||
        (errno = run_plan((struct text){plan, status.st_size}, &failed)))
        die(failed.data);
    free(plan);
}

static void start_agent(void) {
    scoped_fd listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bind(listener, (const struct sockaddr *)&ADDRESS, sizeof ADDRESS) < 0 ||
        (door = open(ADDRESS.sun_path, O_PATH | O_CLOEXEC)) < 0 || unlink(ADDRESS.sun_path) < 0 ||
        listen(listener, 8) < 0)
        die("make the agent's socket");
    long child = syscall(SYS_clone, SIGCHLD | CLONE_NEWPID | CLONE_NEWNS, 0, 0, 0, 0);
    if (child < 0)
        die("start the agent");
    if (child > 0)
        return;
    close(door);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    run_agent(listener, -1, 0);
}

// The port gets its name a moment after its driver has started.
static int open_serial_port(void) {
    for (;; usleep(RETRY_US)) {
        glob_t found;
        int port = -1;
        if (glob("/sys/class/virtio-ports/*/name", 0, NULL, &found))
            continue;
        for (size_t i = 0; i < found.gl_pathc && port < 0; i++) {
            char name[sizeof PORT_NAME + 1] = "", path[64] = "/dev/";
            scoped_fd file = open(found.gl_pathv[i], O_RDONLY | O_CLOEXEC);
            if (read(file, name, sizeof name - 1) > 0 && !strcmp(name, PORT_NAME) &&
                sscanf(found.gl_pathv[i], "/sys/class/virtio-ports/%32[^/]", path + strlen(path)))
                port = open(path, O_RDWR | O_CLOEXEC);
        }
        globfree(&found);
        if (port >= 0)
            return port;
    }
}

static int listen_on_vsock(void) {
    struct sockaddr_vm address = {
        .svm_family = AF_VSOCK, .svm_port = VSOCK_PORT, .svm_cid = VMADDR_CID_ANY};
    int listener = socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) < 0 || listen(listener, 8) < 0)
        die("listen on vsock");
    return listener;
}

static void *carry_replies(void *unused) {
    static char chunk[CHUNK_BYTES];
    for (ssize_t count; (count = read(agent, chunk, sizeof chunk)) > 0;)
        write_all(host, chunk, count);
    if (!is_hanging_up) {
        // The agent has died. A serial line can't be closed, but no frame starts like this.
        write_all(host, memset(chunk, 0xFF, sizeof(struct header)), sizeof(struct header));
        die("reach the agent");
    }
    return unused;
}

static void hang_up(void) {
    if (agent < 0)
        return;
    is_hanging_up = true;
    shutdown(agent, SHUT_RDWR);
    pthread_join(replying, NULL);
    close_keeping_errno(&agent);
    is_hanging_up = is_used = false;
}

static void call_agent(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d", door);
    agent = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(agent, (struct sockaddr *)&address, sizeof address) < 0)
        die("reach the agent");
    if ((errno = pthread_create(&replying, NULL, carry_replies, NULL)))
        die("start a thread");
}

static void take(unsigned char *data, size_t length) {
    static unsigned char greeting[GREETING_BYTES];
    static size_t greeted = GREETING_BYTES;
    static bool is_escaped;
    size_t kept = 0;
    for (size_t at = 0; at < length; at++) {
        unsigned char byte = data[at];
        bool was_escaped = is_escaped;
        // A connection may have ended between the two bytes, so ESCAPE always begins anew.
        if ((is_escaped = byte == ESCAPE))
            continue;
        if (was_escaped && byte == RESET) {
            if (is_used)
                hang_up();
            // Before the greeting, so that a template can hold a connection that is ready.
            if (agent < 0)
                call_agent();
            kept = greeted = 0;
        } else if (greeted == GREETING_BYTES) {
            data[kept++] = was_escaped ? ESCAPE : byte;
        } else {
            greeting[greeted++] = was_escaped ? ESCAPE : byte;
            if (greeted == GREETING_BYTES)
                write_all(host, greeting, GREETING_BYTES);
        }
    }
    if (agent >= 0 && kept) {
        is_used = true;
        write_all(agent, data, kept);
    }
}

_Noreturn void run_guest(const char *line, const char *first_plan) {
    is_guest = true;
    prctl(PR_SET_NAME, "dsec-agent");
    prctl(PR_SET_DUMPABLE, 0);
    // A script that starts this in the background ignores SIGINT, which commands must not inherit.
    for (int number = 1; number < 32; number++)
        signal(number, SIG_DFL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    if (first_plan)
        run_first_plan(first_plan);
    // Both must outlive whatever takes the guest's memory.
    int score = open("/proc/self/oom_score_adj", O_WRONLY);
    write_all(score, "-1000", 5);
    close(score);
    start_agent();

    int listener = line && !strcmp(line, "vsock") ? listen_on_vsock() : -1;
    for (host = listener < 0 ? open_serial_port() : -1;;) {
        static unsigned char chunk[CHUNK_BYTES];
        ssize_t count = read(host, chunk, sizeof chunk);
        if (count > 0) {
            take(chunk, count);
        } else if (listener < 0) {
            usleep(RETRY_US); // A port reads as ended for as long as the host is away.
        } else {
            hang_up();
            close_keeping_errno(&host);
            host = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        }
    }
}
