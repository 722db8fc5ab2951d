// The launcher: a small, long-lived process from which every sandbox is cloned.
//
// Its standard input is a packet socket. Each packet is one letter and one descriptor:
//   S, a listening socket: clone a sandbox, which runs the plan it is sent and becomes an agent
//   H, a connected socket: fork, run the plan that is sent, answer and exit
//   A, the same, but the fork dies as soon as the other end closes
//   L, a connected socket: run the plan here, for all later children to inherit
// The launcher reads no sandbox's plan, so none is born with another's secrets in memory.
#include <limits.h>
#include <malloc.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "agent.h"
#include "kernel.h"
#include "layers.h"
#include "plan.h"

enum { CONTROL = STDIN_FILENO };

static _Noreturn void die(const char *what) {
    fprintf(stderr, "%s: %s\n", what, strerror(errno));
    _exit(EXIT_FAILURE);
}

// SIGIO kills, even in the middle of a long system call. Returns false if it is too late for that.
static bool die_with(int connection) {
    return fcntl(connection, F_SETOWN, getpid()) == 0 && fcntl(connection, F_SETFL, O_ASYNC) == 0 &&
           poll(&(struct pollfd){connection, POLLIN, 0}, 1, 0) == 0;
}

// Reads one plan and runs it. Answers with the error, or as to a HELLO. If the frame's verb is
// not zero, the rest of the plan follows in another.
static bool serve_plan(int connection, pid_t host_pid, bool is_abandonable) {
    struct header header;
    if (!read_exactly(connection, &header, sizeof header) || header.length > MAX_FRAME_BYTES)
        return false;
    char *plan = allocate(header.length);
    if (!read_exactly(connection, plan, header.length) || (is_abandonable && !die_with(connection)))
        return false;
    struct text failed = {"", 0};
    int error = run_plan((struct text){plan, header.length}, &failed);
    struct buffer fields = {0}, frame = {0};
    if (error)
        put_text(&fields, failed.data, failed.length);
    else
        put_hello(&fields, host_pid);
    put_frame(&frame, header.id, error, &fields);
    // If the daemon has died, its successor finds this sandbox by its socket.
    write_all(connection, buffer_data(&frame), frame.length);
    buffer_clear(&fields);
    buffer_clear(&frame);
    free(plan);
    return !error && (!header.code || serve_plan(connection, host_pid, is_abandonable));
}

static _Noreturn void run_child(char kind, int fd, int null) {
    for (int standard = 0; standard < 3; standard++)
        dup2(null, standard);
    close(null);
    signal(SIGCHLD, SIG_DFL);
    if (kind != 'S') {
        // The daemon's parent may have blocked it.
        sigset_t none;
        sigemptyset(&none);
        sigprocmask(SIG_SETMASK, &none, NULL);
        _exit(!serve_plan(fd, 0, kind == 'A'));
    }

    // /proc is still the host's, so it gives the pid by which the node can kill this sandbox.
    char host_pid[16] = {0};
    int connection = accept4(fd, NULL, NULL, SOCK_CLOEXEC);
    if (connection < 0 || readlink("/proc/self", host_pid, sizeof host_pid - 1) < 0 ||
        !serve_plan(connection, atoi(host_pid), false))
        _exit(EXIT_FAILURE);
    prctl(PR_SET_NAME, "dsec-agent");
    run_agent(fd, connection, atoi(host_pid));
}

// Returns the descriptor, or -1 once the daemon has gone.
static int receive(char *kind) {
    _Alignas(struct cmsghdr) char space[CMSG_SPACE(sizeof(int))];
    struct iovec letter = {kind, 1};
    struct msghdr message = {
        .msg_iov = &letter, .msg_iovlen = 1, .msg_control = space, .msg_controllen = sizeof space};
    int fd = -1;
    if (recvmsg(CONTROL, &message, MSG_CMSG_CLOEXEC) > 0 && CMSG_FIRSTHDR(&message))
        memcpy(&fd, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof fd);
    return fd;
}

static _Noreturn void run_launcher(void) {
    // Mounts made here never show on the host, and vanish with their last user.
    if (unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0)
        die("can't make a mount namespace");
    syscall(NR_CLOSE_RANGE, 3, ~0U, 0);
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    if (null < 0 || chdir("/") < 0 || prctl(PR_SET_DUMPABLE, 0) < 0)
        die("can't start the launcher");
    prctl(PR_SET_NAME, "dsec-launcher");
    umask(0);
    // Whatever the daemon's parent ignored, as nohup does, must not reach the commands.
    for (int number = 1; number < 32; number++)
        signal(number, SIG_DFL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    signal(SIGCHLD, SIG_IGN);
    // A fixed threshold returns large buffers to the kernel as soon as they are freed.
    mallopt(M_MMAP_THRESHOLD, 128 << 10);
    // Else every folder that is listed would grow the heap and shrink it again.
    mallopt(M_TRIM_THRESHOLD, 256 << 10);
    if (!write_all(CONTROL, "R", 1))
        die("can't reach the daemon");

    char kind;
    for (int fd; (fd = receive(&kind)) >= 0; close(fd)) {
        // The plan makes the other namespaces, so that costly work runs on every core.
        // If the clone fails, closing the socket tells the daemon.
        if (kind == 'L')
            serve_plan(fd, 0, false);
        else if (syscall(SYS_clone, SIGCHLD | (kind == 'S' ? CLONE_NEWPID : 0), 0, 0, 0, 0) == 0)
            run_child(kind, fd, null);
    }
    _exit(EXIT_SUCCESS);
}

// Runs again from a sealed copy, so that no sandbox can reach the installed file through /proc.
// Only after an exec does the memory belong to the new user namespace, and so stay closed to
// the sandboxes below it.
static _Noreturn void exec_launcher(void) {
    char *arguments[] = {"dsec-agent", NULL}, *environment[] = {NULL};
    int self = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
    int copy = memfd_create("dsec-agent", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (copy >= 0 && sendfile(copy, self, NULL, INT_MAX) > 0 &&
        fcntl(copy, F_ADD_SEALS, F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE) == 0)
        fexecve(copy, arguments, environment);
    // Hosts may forbid executing memory files.
    fexecve(self, arguments, environment);
    die("can't execute the launcher");
}

// Runs the plan in the file on standard input, with a sandbox's mount namespace in the last slot.
static int visit(int namespace) {
    struct stat status;
    if (fstat(STDIN_FILENO, &status) < 0 || prctl(PR_SET_DUMPABLE, 0) < 0)
        return errno;
    char *plan = allocate(status.st_size + 1);
    if (!read_exactly(STDIN_FILENO, plan, status.st_size))
        return errno;
    fill_slot(SLOT_COUNT - 1, namespace);
    signal(SIGPIPE, SIG_IGN);
    umask(0);
    struct text failed = {"", 0};
    int error = run_plan((struct text){plan, status.st_size}, &failed);
    if (error)
        write_all(STDERR_FILENO, failed.data, failed.length);
    free(plan);
    return error;
}

int main(int argc, char **argv) {
    if (argc && !strcmp(basename(argv[0]), "dsnap"))
        return run_dsnap(argc, argv);
    if (argc < 2)
        run_launcher();
    if (!strcmp(argv[1], "--layers") && argc == 2 + LAYER_FILE_COUNT)
        serve_layers(argv + 2);
    if (!strcmp(argv[1], "--visit") && argc == 3)
        return visit(atoi(argv[2]));
    if (!strcmp(argv[1], "--guest") && argc <= 4)
        run_guest(argv[2], argc == 4 ? argv[3] : NULL);
    if (!strcmp(argv[1], "--userns")) {
        char mapped;
        if (unshare(CLONE_NEWUSER) < 0)
            die("can't make a user namespace");
        if (!write_all(CONTROL, "U", 1) || !read_exactly(CONTROL, &mapped, 1))
            die("the ids were not mapped");
    } else if (strcmp(argv[1], "--root")) {
        errno = EINVAL;
        die("dsec-agent is started by dsecslurmd");
    }
    exec_launcher();
}
