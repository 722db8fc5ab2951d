// Starts a command: forks, runs its plan (join the cgroups, drop privileges), and executes it.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "kernel.h"
#include "plan.h"
#include "process.h"

struct command {
    struct text arguments, environment, plan;
    // Run only by a child that could not be born in `cgroup_slot`.
    struct text join_plan;
    int64_t cgroup_slot;
    uid_t uid;
};

// The strings of a list, each of which ends in a NUL.
static char **split(struct text list) {
    size_t count = 0;
    char **strings = allocate((list.length + 1) * sizeof *strings);
    for (size_t at = 0; at < list.length; at += strlen(list.data + at) + 1)
        strings[count++] = (char *)(uintptr_t)(list.data + at);
    return strings;
}

static _Noreturn void run_child(const struct command *command, bool in_cgroup, const int streams[3],
                                int failure_pipe) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    for (int number = 1; number < 32; number++)
        signal(number, SIG_DFL);
    setsid();
    for (int i = 0; i < 3; i++)
        dup2(streams[i], i);

    struct text failed;
    int error = in_cgroup ? 0 : run_plan(command->join_plan, &failed);
    if (error || (error = run_plan(command->plan, &failed))) {
        dprintf(failure_pipe, "%d %.1024s", error, failed.data);
        _exit(EXIT_FAILURE);
    }
    char **arguments = split(command->arguments);
    environ = split(command->environment);
    execvp(arguments[0], arguments);
    error = errno;
    // As a shell reports it. A file that is there but is "not found" names a missing interpreter.
    bool exists = error == ENOENT && strchr(arguments[0], '/') && access(arguments[0], F_OK) == 0;
    dprintf(STDERR_FILENO, "%s: %s\n", arguments[0],
            exists ? "its interpreter was not found" : strerror(error));
    _exit(error == ENOENT ? 127 : 126);
}

// Being born in a cgroup takes no global lock, unlike moving there.
static pid_t fork_into(int cgroup, bool *in_cgroup) {
    const uint64_t into_cgroup = UINT64_C(1) << 33;
    uint64_t arguments[] = {into_cgroup, 0, 0, 0, SIGCHLD, 0, 0, 0, 0, 0, cgroup};
    pid_t pid = cgroup < 0 ? -1 : syscall(NR_CLONE3, arguments, sizeof arguments);
    *in_cgroup = pid >= 0;
    return *in_cgroup ? pid : fork();
}

static int start(struct process *process, const struct command *command) {
    bool one_sink = process->outputs[0].sink == process->outputs[1].sink;
    int failure[2];
    if (pipe2(failure, O_CLOEXEC | O_NONBLOCK) < 0)
        return errno;
    scoped_fd failure_reader = failure[0];
    scoped_fd failure_writer = failure[1];
    scoped_fd in = open("/dev/null", O_RDONLY | O_CLOEXEC);
    scoped_fd out = output_open(&process->outputs[0], one_sink);
    scoped_fd err = output_open(&process->outputs[1], one_sink);
    // Only the owner of a pipe may open it again as /dev/stdout.
    if (in < 0 || out < 0 || err < 0 || fchown(out, command->uid, -1) < 0 ||
        fchown(err, command->uid, -1) < 0)
        return errno;

    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    process->started_realtime_ns = now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
    bool in_cgroup;
    if ((process->pid = fork_into(slot_fd(command->cgroup_slot), &in_cgroup)) < 0)
        return errno;
    if (process->pid == 0)
        run_child(command, in_cgroup, (int[]){in, out, err}, failure_writer);
    process->failure_pipe = take_fd(&failure_reader);
    return 0;
}

static int64_t deadline(int64_t start_ms, uint64_t after_ms) {
    return after_ms && after_ms < INT64_MAX / 2 ? start_ms + (int64_t)after_ms : 0;
}

static void read_settings(struct reader *request, struct process *process) {
    process->started_ms = monotonic_ms();
    process->timeout_at_ms = deadline(process->started_ms, read_number(request));
    process->grace_ms = (uint32_t)read_number(request);
    process->warn_at_ms = deadline(process->started_ms, read_number(request));
    process->warning_signal = read_number(request);
    process->warn_all = read_number(request);
    uint32_t head_limit = read_number(request);
    uint32_t tail_limit = read_number(request);
    int64_t sink_limit = read_number(request) & (INT64_MAX / 2);
    for (int i = 0; i < 2; i++) {
        process->sinks[i] = (struct sink){slot_fd(read_number(request)), sink_limit, 0, 0};
        process->outputs[i] = (struct output){.watch.fd = -1,
                                              .head_limit = head_limit,
                                              .tail_limit = tail_limit,
                                              .sink = &process->sinks[i]};
    }
    if (process->sinks[0].fd >= 0 && process->sinks[0].fd == process->sinks[1].fd) {
        process->sinks[1].fd = -1;
        process->outputs[1].sink = &process->sinks[0];
    }
}

int handle_spawn(struct reader *request, struct buffer *reply) {
    struct text key = read_text(request);
    struct process *process = find_process(key.data);
    if (!process) {
        struct command command;
        command.arguments = read_text(request);
        command.environment = read_text(request);
        command.plan = read_text(request);
        command.join_plan = read_text(request);
        command.cgroup_slot = read_number(request);
        command.uid = read_number(request);
        process = allocate(sizeof *process);
        read_settings(request, process);
        int error = request->bad || !command.arguments.length ? EPROTO : start(process, &command);
        if (error) {
            output_free(&process->outputs[0]);
            output_free(&process->outputs[1]);
            free(process);
            return error;
        }
        process->key = memcpy(allocate(key.length + 1), key.data, key.length);
        add_process(process);
    }
    put_number(reply, process->started_realtime_ns);
    return 0;
}
