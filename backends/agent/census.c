#include "census.h"

#include <dirent.h>
#include <inttypes.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "kernel.h"

enum { LINE_BYTES = 512 };

static bool read_line(int folder, const char *path, char line[LINE_BYTES]) {
    scoped_fd fd = openat(folder, path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? -1 : read(fd, line, LINE_BYTES - 1);
    line[length > 0 ? length : 0] = '\0';
    return length > 0;
}

struct birth latest_birth(void) {
    char line[LINE_BYTES];
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    int64_t per_second = sysconf(_SC_CLK_TCK);
    struct birth birth = {now.tv_sec * per_second + now.tv_nsec / (1000000000 / per_second), 0};
    if (read_line(AT_FDCWD, "/proc/loadavg", line))
        sscanf(line, "%*s %*s %*s %*s %d", &birth.pid);
    return birth;
}

static ino_t namespace_at(int folder, const char *path) {
    struct stat status;
    return fstatat(folder, path, &status, AT_EMPTY_PATH) == 0 ? status.st_ino : 0;
}

int open_family_namespace(pid_t pid) {
    char path[40];
    snprintf(path, sizeof path, "/proc/%d/ns/cgroup", pid);
    scoped_fd fd = open(path, O_RDONLY | O_CLOEXEC);
    bool is_own = fd >= 0 && namespace_at(fd, "") != namespace_at(AT_FDCWD, "/proc/self/ns/cgroup");
    return is_own ? take_fd(&fd) : -1;
}

// Climbs to the ancestor that is a child of the shell, or an orphan, and asks when that was born.
static bool is_recent(const struct family *family, pid_t pid) {
    enum { MAX_GENERATIONS = 4096 };
    for (int generation = 0; pid != family->shell && generation < MAX_GENERATIONS; generation++) {
        char path[32], line[LINE_BYTES];
        snprintf(path, sizeof path, "/proc/%d/stat", pid);
        const char *after_name = read_line(AT_FDCWD, path, line) ? strrchr(line, ')') : NULL;
        pid_t parent;
        int64_t tick;
        if (!after_name || sscanf(after_name,
                                  ") %*s %d %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s "
                                  "%*s %*s %*s %*s %" SCNd64,
                                  &parent, &tick) != 2)
            return false;
        if (parent <= 1 || parent == family->shell)
            return tick > family->since.tick ||
                   (tick == family->since.tick && pid > family->since.pid);
        pid = parent;
    }
    return false;
}

typedef void visitor(pid_t pid, int thread_folder, void *context);

// By thread, since a process whose first thread has exited shows no namespace of its own.
static int for_each_thread(const struct family *family, visitor *visit, void *context) {
    pid_t self = getpid(), spared = family && family->is_all ? family->spared : 0;
    family = family && family->is_all ? NULL : family;
    ino_t wanted = family && family->namespace >= 0 ? namespace_at(family->namespace, "") : 0;
    DIR *processes = family && !wanted ? NULL : opendir("/proc");
    int count = 0;
    for (struct dirent *process; processes && (process = readdir(processes));) {
        char path[32];
        pid_t pid = atoi(process->d_name);
        if (pid <= 1 || pid == self || pid == spared ||
            (family && family->shell && !is_recent(family, pid)))
            continue;
        snprintf(path, sizeof path, "/proc/%d/task", pid);
        DIR *threads = opendir(path);
        for (struct dirent *thread; threads && (thread = readdir(threads));) {
            if (thread->d_name[0] == '.')
                continue;
            scoped_fd folder = openat(dirfd(threads), thread->d_name, O_PATH | O_CLOEXEC);
            if (folder >= 0 && (!family || namespace_at(folder, "ns/cgroup") == wanted)) {
                visit(pid, folder, context);
                count++;
            }
        }
        if (threads)
            closedir(threads);
    }
    if (processes)
        closedir(processes);
    return count;
}

struct sending {
    int number;
    pid_t latest;
};

// Once for each process, or a handler would run as often as it has threads.
static void send_signal(pid_t pid, int thread_folder, void *context) {
    (void)thread_folder;
    struct sending *sending = context;
    if (pid != sending->latest)
        kill(pid, sending->number);
    sending->latest = pid;
}

int signal_family(const struct family *family, int number) {
    return for_each_thread(family, send_signal, &(struct sending){number, 0});
}

static bool is_in_state(int folder, const char *path, char state) {
    char line[LINE_BYTES];
    const char *after_name = read_line(folder, path, line) ? strrchr(line, ')') : NULL;
    return after_name && after_name[1] && after_name[2] == state;
}

struct search {
    char state;
    bool found;
};

static void look_for_state(pid_t pid, int thread_folder, void *context) {
    (void)pid;
    struct search *search = context;
    search->found = search->found || is_in_state(thread_folder, "stat", search->state);
}

static bool has_state(const struct family *family, char state) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/stat", family ? family->shell : 0);
    struct search search = {state, is_in_state(AT_FDCWD, path, state)};
    if (!search.found)
        for_each_thread(family, look_for_state, &search);
    return search.found;
}

bool wants_cpu(const struct family *family) { return has_state(family, 'R'); }

bool is_blocked(const struct family *family) { return has_state(family, 'D'); }

struct state_visit {
    state_visitor *visit;
    void *context;
};

static void visit_state(pid_t pid, int thread_folder, void *context) {
    const struct state_visit *wanted = context;
    char line[LINE_BYTES];
    const char *after_name = read_line(thread_folder, "stat", line) ? strrchr(line, ')') : NULL;
    if (after_name && after_name[1])
        wanted->visit(pid, after_name[2], wanted->context);
}

void for_each_state(const struct family *family, state_visitor *visit, void *context) {
    for_each_thread(family, visit_state, &(struct state_visit){visit, context});
}
