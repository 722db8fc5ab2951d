// Starts a command: forks, runs its plan (join the cgroups, drop privileges), and executes it.
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "kernel.h"
#include "plan.h"
#include "process.h"

struct command {
    // Lists of strings, each of which ends in a NUL. The first program that exists is executed.
    // A call with no program is forked by the warm interpreter, which gets the arguments.
    struct text programs, arguments, environment;
    struct text plan;
    // Run only by a child that could not be born in `cgroup_slot`.
    struct text join_plan;
    int64_t cgroup_slot;
    uid_t uid;
    struct text input;
    bool keeps_input_open, has_terminal;
    // A program that can't be executed is a failure to start, and not a result.
    bool must_exist;
    struct winsize terminal;
};

// Leaves `spare` empty places at the front.
static char **split(struct text list, size_t spare) {
    size_t count = spare;
    for (size_t at = 0; at < list.length; at += strlen(list.data + at) + 1)
        count++;
    char **strings = allocate((count + 1) * sizeof *strings);
    for (size_t at = 0; at < list.length; at += strlen(list.data + at) + 1)
        strings[spare++] = (char *)(uintptr_t)(list.data + at);
    return strings;
}

// A file that is there but is "not found" needs an interpreter that is missing.
static bool report_missing_interpreter(const char *path) {
    char start[256] = "";
    int file = strchr(path, '/') ? open(path, O_RDONLY | O_NONBLOCK) : -1;
    if (file < 0 || read(file, start, sizeof start - 1) < 0)
        return false;
    char *name = strncmp(start, "#!", 2) ? NULL : strtok(start + 2, " \t\n");
    dprintf(STDERR_FILENO, "%s: its interpreter %s%sis not in the sandbox\n", path,
            name ? name : "", name ? " " : "");
    return true;
}

static _Noreturn void execute(const struct command *command, int failure_pipe) {
    char **arguments = split(command->arguments, 1);
    environ = split(command->environment, 0);
    errno = ENOENT;
    for (char **program = split(command->programs, 0); *program && errno == ENOENT; program++)
        execvp(arguments[0] = *program, arguments);
    int error = errno;
    if (command->must_exist)
        dprintf(failure_pipe, "%d run %.1024s", error, arguments[0]);
    if (error != ENOENT || !report_missing_interpreter(arguments[0]))
        dprintf(STDERR_FILENO, "%s: %s\n", arguments[0], strerror(error));
    _exit(error == ENOENT ? 127 : 126);
}

static _Noreturn void run_child(const struct command *command, bool in_cgroup, const int streams[3],
                                int failure_pipe) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    signal(SIGPIPE, SIG_DFL);
    signal(SIGXFSZ, SIG_DFL);
    setsid();
    for (int i = 0; i < 3; i++)
        dup2(streams[i], i);
    if (command->has_terminal)
        ioctl(STDIN_FILENO, TIOCSCTTY, 0);

    struct text failed;
    int error = in_cgroup ? 0 : run_plan(command->join_plan, &failed);
    if (error || (error = run_plan(command->plan, &failed))) {
        dprintf(failure_pipe, "%d %.1024s", error, failed.data);
        _exit(EXIT_FAILURE);
    }
    // Else a path through /proc/self/fd would lead from there to the host's programs.
    fill_slot(command->cgroup_slot, -1);
    execute(command, failure_pipe);
}

// Being born in a cgroup takes no global lock, unlike moving there.
static pid_t fork_into(int cgroup, bool *in_cgroup) {
    const uint64_t into_cgroup = UINT64_C(1) << 33;
    uint64_t arguments[] = {into_cgroup, 0, 0, 0, SIGCHLD, 0, 0, 0, 0, 0, cgroup};
    pid_t pid = cgroup < 0 ? -1 : syscall(NR_CLONE3, arguments, sizeof arguments);
    *in_cgroup = pid >= 0;
    return *in_cgroup ? pid : fork();
}

static int copy_fd(int fd) {
    return fcntl(fd, F_DUPFD_CLOEXEC, 0);
}

// Each of these two returns the command's end, or -1.
static int open_terminal(struct process *process, const struct command *command) {
    int master = open("/dev/pts/ptmx", O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (master < 0 || !output_adopt(&process->outputs[0], master) ||
        !input_adopt(&process->input, copy_fd(master)) || ioctl(master, TIOCSPTLCK, &(int){0}) < 0 ||
        ioctl(master, TIOCSWINSZ, &command->terminal) < 0)
        return -1;
    return ioctl(master, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC);
}

static int open_input(struct process *process, const struct command *command) {
    if (!command->input.length && !command->keeps_input_open)
        return open("/dev/null", O_RDONLY | O_CLOEXEC);
    // A judge's programs expect a file, whose size they can ask for.
    if (process->kind == CALL && !command->keeps_input_open)
        return memory_file(command->input);
    int ends[2];
    bool is_shell = process->kind == SHELL || process->kind == INTERPRETER;
    if (is_shell ? socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) : pipe2(ends, O_CLOEXEC))
        return -1;
    scoped_fd theirs = ends[0];
    if (!input_adopt(&process->input, ends[1]) ||
        (is_shell && !watch_statuses(process, copy_fd(ends[1]))))
        return -1;
    return take_fd(&theirs);
}

// Only the owner of a pipe may open it again, as /dev/stdout.
static bool hand_over(int fd, uid_t uid) {
    return fd >= 0 && (uid == geteuid() || fchown(fd, uid, -1) == 0);
}

static int fork_command(struct process *process, const struct command *command, const int streams[3]) {
    int failure[2];
    if (pipe2(failure, O_CLOEXEC | O_NONBLOCK) < 0)
        return errno;
    scoped_fd failure_reader = failure[0];
    scoped_fd failure_writer = failure[1];
    bool in_cgroup;
    if ((process->pid = fork_into(slot_fd(command->cgroup_slot), &in_cgroup)) < 0)
        return errno;
    if (process->pid == 0)
        run_child(command, in_cgroup, streams, failure_writer);
    process->failure_pipe = take_fd(&failure_reader);
    return 0;
}

static int start(struct process *process, const struct command *command) {
    bool one_sink = process->outputs[0].sink == process->outputs[1].sink;
    bool terminal = command->has_terminal;
    scoped_fd in = terminal ? open_terminal(process, command) : open_input(process, command);
    if (in < 0 || (process->input.watch.fd >= 0 && !hand_over(in, command->uid)))
        return errno;
    scoped_fd out = terminal ? copy_fd(in) : output_open(&process->outputs[0], one_sink);
    scoped_fd err = terminal ? copy_fd(in) : output_open(&process->outputs[1], one_sink);
    if (!hand_over(out, command->uid) || !hand_over(err, command->uid))
        return errno;

    int streams[] = {in, out, err};
    int error = command->programs.length ? fork_command(process, command, streams)
                                         : fork_warm(process, streams, command->arguments);
    if (error || process->input.watch.fd < 0)
        return error;
    input_write(&process->input, command->input.data, command->input.length);
    if (!command->keeps_input_open)
        input_close(&process->input);
    return 0;
}

static void read_command(struct reader *request, struct command *command) {
    command->programs = read_text(request);
    command->arguments = read_text(request);
    command->environment = read_text(request);
    command->plan = read_text(request);
    command->join_plan = read_text(request);
    command->cgroup_slot = read_number(request);
    command->uid = read_number(request);
    command->input = read_text(request);
    command->keeps_input_open = read_number(request);
    command->has_terminal = read_number(request);
    command->terminal.ws_row = read_number(request);
    command->terminal.ws_col = read_number(request);
}

static void read_script_settings(struct reader *request, struct process *process) {
    process->answer_at_ms = process->started_ms + (uint32_t)read_number(request);
    process->grace_ms = (uint32_t)read_number(request);
    int64_t warn_after_ms = read_number(request) & (INT64_MAX / 2);
    process->warn_at_ms = warn_after_ms ? process->started_ms + warn_after_ms : 0;
    process->warning_signal = read_number(request);
    process->warning_audience = read_number(request);
    int64_t sink_limit = read_number(request) & (INT64_MAX / 2);
    for (int i = 0; i < 2; i++)
        process->sinks[i] = (struct sink){slot_fd(read_number(request)), sink_limit, 0, 0};
    if (process->sinks[0].fd >= 0 && process->sinks[0].fd == process->sinks[1].fd) {
        process->sinks[1].fd = -1;
        process->outputs[1].sink = &process->sinks[0];
    }
}

// Answers ESHUTDOWN once a batch task's script has ended.
int handle_spawn(struct reader *request, struct buffer *reply) {
    struct text key = read_text(request);
    struct process *process = find_process(key.data);
    if (process)
        return answer_started(process, reply);
    uint64_t kind = read_number(request);
    if (kind > INTERPRETER || kind == IN_SHELL || kind == CONNECTION)
        return EPROTO;
    if (script_has_ended())
        return ESHUTDOWN;
    if (is_resting())
        return NOT_YET;
    process = new_process(kind, request);
    struct command command = {0};
    read_command(request, &command);
    if (kind == CALL)
        process->family = all_but_the_interpreter();
    // A batch task's script has settings, whichever its kind.
    if (kind == SCRIPT || (kind == CALL && !key.length))
        read_script_settings(request, process);
    else
        command.must_exist = kind == CALL;
    bool is_bad = request->bad || (!command.programs.length && kind != CALL);
    int error = is_bad ? EPROTO : start(process, &command);
    return settle_process(process, key, error, reply);
}
