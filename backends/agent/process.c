#include "process.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>

#include "kernel.h"

// How soon to kill again, for processes that were being forked during the last round.
enum { KILL_INTERVAL_MS = 10 };
// Input beyond this waits in the node, and so holds up its writer.
enum { MAX_UNSENT_INPUT_BYTES = 1 << 20 };
// About how often a command is looked at before its timeout, to tell whether others starved it.
enum { SAMPLES = 32 };

static struct process *processes;
static bool has_children;

struct process *first_process(void) {
    return processes;
}

struct process *find_process(const char *key) {
    struct process *process = processes;
    while (process && (!process->key || strcmp(process->key, key)))
        process = process->next;
    return process;
}

bool script_has_ended(void) {
    const struct process *script = find_process("");
    return script && script->exited;
}

bool is_starting(const struct process *process) {
    struct pollfd pipe = {process->failure_pipe, POLLIN, 0};
    return pipe.fd >= 0 && poll(&pipe, 1, 0) == 0;
}

// At random, so that no command can be busy just when it is looked at.
static void plan_sample(struct process *process, int64_t now_ms) {
    uint32_t chance = 0;
    if (getrandom(&chance, sizeof chance, GRND_NONBLOCK) < 0)
        chance = now_ms;
    int64_t mean_ms = (process->timeout_at_ms - process->started_ms) / SAMPLES + 1;
    process->sample_at_ms = now_ms + mean_ms / 2 + 1 + chance % mean_ms;
}

struct process *new_process(enum kind kind, struct reader *request) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    struct process *process = allocate(sizeof *process);
    process->kind = kind;
    process->started_realtime_ns = now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
    process->started_ms = running_ms();
    process->statuses.fd = process->input.watch.fd = -1;
    process->family.namespace = process->failure_pipe = -1;

    int64_t timeout_ms = read_number(request) & (INT64_MAX / 2);
    process->timeout_at_ms = timeout_ms ? process->started_ms + timeout_ms : 0;
    if (timeout_ms && kind != CONNECTION)
        plan_sample(process, process->started_ms);
    uint32_t head_limit = read_number(request);
    uint32_t tail_limit = read_number(request);
    int64_t patience_ms = read_number(request) & (INT64_MAX / 2);
    for (int i = 0; i < 2; i++) {
        process->sinks[i].fd = -1;
        process->outputs[i] = (struct output){.watch.fd = -1,
                                              .head_limit = head_limit,
                                              .tail_limit = tail_limit,
                                              .patience_ms = patience_ms,
                                              .sink = &process->sinks[i]};
    }
    return process;
}

static void free_process(struct process *process) {
    watch_close(&process->statuses);
    input_free(&process->input);
    output_free(&process->outputs[0]);
    output_free(&process->outputs[1]);
    buffer_clear(&process->failure);
    buffer_clear(&process->shell_text);
    free(process);
}

int answer_started(const struct process *process, struct buffer *reply) {
    if (!process->finished && process->answer_at_ms > running_ms()) {
        wake_after_running(process->answer_at_ms);
        return NOT_YET;
    }
    put_number(reply, process->started_realtime_ns);
    return 0;
}

int settle_process(struct process *process, struct text key, int error, struct buffer *reply) {
    if (error) {
        free_process(process);
        return error;
    }
    process->key = memcpy(allocate(key.length + 1), key.data, key.length);
    process->next = processes;
    processes = process;
    has_children |= process->pid > 0;
    return answer_started(process, reply);
}

void mark_exited(struct process *process, int status) {
    process->exited = true;
    process->status = status;
    process->duration_ms = running_ms() - process->started_ms;
}

static int64_t cpu_us_of(const struct rusage *usage) {
    int64_t seconds = usage->ru_utime.tv_sec + usage->ru_stime.tv_sec;
    return seconds * 1000000 + usage->ru_utime.tv_usec + usage->ru_stime.tv_usec;
}

void reap_children(void) {
    int status;
    pid_t pid;
    struct rusage usage;
    while ((pid = wait4(-1, &status, WNOHANG | __WALL, &usage)) > 0)
        for (struct process *process = processes; process; process = process->next)
            if (process->pid == pid && !process->exited) {
                mark_exited(process, status);
                process->cpu_us = cpu_us_of(&usage), process->max_rss_kib = usage.ru_maxrss;
                if (process->partner && process->kind == INTERPRETER) {
                    static const char failure[] = "32 keep the warm interpreter";
                    buffer_append(&process->partner->failure, failure, sizeof failure - 1);
                }
                if (process->partner)
                    leave_shell(process->partner, status);
            }
    has_children = pid == 0;
}

static void finish(struct process *process);

static void signal_sandbox(int number) {
    struct family family = all_but_the_interpreter();
    if (family.spared)
        signal_family(&family, number);
    else
        kill(-1, number);
}

static bool owns_sandbox(const struct process *process) {
    return process->kind == SCRIPT || process->kind == CALL;
}

static void send_signal(struct process *process, int number, enum audience audience) {
    // The pid of a warm call is known only to the interpreter.
    bool is_warm = process->kind == CALL && process->partner;
    // A cold call may have an interpreter beside it too, which must be spared.
    if (audience == SANDBOX || is_warm || (audience == OTHERS && process->kind == CALL))
        signal_sandbox(number);
    else if (audience == OTHERS)
        signal_family(&(struct family){.is_all = true, .spared = process->pid}, number);
    else if (process->pid > 0 && !process->exited)
        // A child that has not yet made its session has no group.
        if (audience != GROUP || kill(-process->pid, number) < 0)
            kill(process->pid, number);
}

// Null for a script, whose family is the whole sandbox.
static const struct family *family_of(struct process *process) {
    if (process->kind == SCRIPT)
        return NULL;
    pid_t member = process->kind == IN_SHELL ? process->partner->pid : process->pid;
    if (process->family.namespace < 0 && !process->family.is_all)
        process->family.namespace = open_family_namespace(member);
    return &process->family;
}

static void stop(struct process *process, enum cause cause, int64_t grace_ms) {
    if (process->kill_at_ms > running_ms() + grace_ms)
        process->kill_at_ms = running_ms() + grace_ms;
    if (process->exited || process->cause != BY_ITSELF)
        return;
    process->cause = cause;
    if (process->kind == CONNECTION) {
        mark_exited(process, 0);
        finish(process);
        return;
    }
    process->stopped_at_ms = running_ms();
    process->kill_at_ms = process->stopped_at_ms + grace_ms;
    if (!owns_sandbox(process)) {
        // Were it to exit now, it would take the name of its family with it.
        send_signal(process, SIGSTOP, GROUP);
        family_of(process);
    }
    if (owns_sandbox(process) && grace_ms) {
        signal_sandbox(SIGTERM);
        signal_sandbox(SIGCONT);
    }
}

static void release(struct process *process) {
    free(process->key);
    process->key = NULL;
    for (int i = 0; i < 2; i++) {
        buffer_clear(&process->outputs[i].head);
        buffer_clear(&process->outputs[i].tail);
    }
}

bool give_up(struct process *process) {
    if (process->finished)
        release(process);
    else
        stop(process, BY_STOP, 0);
    return process->finished;
}

// One round of killing. Returns whether anything was left to kill.
static bool kill_round(struct process *process, int64_t now_ms) {
    if (process->kind == SCRIPT) {
        if (has_children) {
            hasten_everything();
            kill(-1, SIGKILL);
        }
        return has_children;
    }
    // Stopped first, or the last of a fork bomb would fill the places of the first.
    int count = signal_family(&process->family, SIGSTOP);
    if (process->kind == IN_SHELL && !process->exited)
        interrupt_shell_command(process, now_ms);
    if (count)
        kill_family(&process->family);
    else if (process->pid > 0 && is_starting(process) && !process->exited)
        kill_process(process->pid);
    send_signal(process, SIGKILL, GROUP);
    return count || !process->exited;
}

static bool is_due(int64_t *deadline_ms, int64_t now_ms) {
    if (*deadline_ms > now_ms)
        wake_after_running(*deadline_ms);
    if (!*deadline_ms || *deadline_ms > now_ms)
        return false;
    *deadline_ms = 0;
    return true;
}

static void finish(struct process *process) {
    char failure[4096];
    ssize_t length = read(process->failure_pipe, failure, sizeof failure);
    buffer_append(&process->failure, failure, length > 0 ? length : 0);
    close_keeping_errno(&process->failure_pipe);
    close_keeping_errno(&process->family.namespace);
    watch_close(&process->statuses);
    input_free(&process->input);
    output_end(&process->outputs[0]);
    output_end(&process->outputs[1]);
    if (process->kind == CONNECTION)
        watch_close(&process->outputs[0].watch);
    // Network filesystems report a full disk only now.
    for (int i = 0; i < 2; i++)
        if (process->sinks[i].fd >= 0 && close(take_fd(&process->sinks[i].fd)) < 0)
            process->sinks[i].error = errno;
    process->finished = true;
}

static void advance(struct process *process, int64_t now_ms) {
    output_advance(&process->outputs[0], now_ms);
    output_advance(&process->outputs[1], now_ms);
    if (process->kind == CONNECTION && process->outputs[0].watch.fd < 0)
        mark_exited(process, 0);
    if (!process->exited && is_due(&process->warn_at_ms, now_ms))
        send_signal(process, process->warning_signal, process->warning_audience);
    if (!process->exited && process->timeout_at_ms && is_due(&process->sample_at_ms, now_ms)) {
        process->samples++;
        process->ready_samples += is_starting(process) || wants_cpu(family_of(process));
        process->blocked_samples += is_blocked(family_of(process));
        plan_sample(process, now_ms);
        wake_after_running(process->sample_at_ms);
    }
    if (!process->exited && is_due(&process->timeout_at_ms, now_ms))
        stop(process, BY_TIMEOUT, process->grace_ms);
    if (process->finished)
        return;

    // Once a script has ended nothing may run, or it could change the result.
    bool takes_all_along = owns_sandbox(process) || process->cause != BY_ITSELF;
    if (process->exited ? takes_all_along : is_due(&process->kill_at_ms, now_ms)) {
        if (kill_round(process, now_ms)) {
            wake_after_running(process->kill_at_ms = running_ms() + KILL_INTERVAL_MS);
            return;
        }
    }
    if (process->exited)
        finish(process);
}

void advance_processes(void) {
    int64_t now_ms = running_ms();
    for (struct process **link = &processes, *process; (process = *link);) {
        if (!process->finished)
            advance(process, now_ms);
        // One that was released stays while background processes hold its pipes.
        if (process->key || process->outputs[0].watch.fd >= 0 || process->outputs[1].watch.fd >= 0) {
            link = &process->next;
        } else {
            *link = process->next;
            free_process(process);
        }
    }
}

// Each handler below starts with a key, and answers ESRCH if there is no such command.
static struct process *read_key(struct reader *request) {
    return find_process(read_text(request).data);
}

// Signal 0 stops the command and all that it started.
int handle_signal(struct reader *request, struct buffer *reply) {
    (void)reply;
    struct process *process = read_key(request);
    int number = read_number(request);
    enum audience audience = read_number(request);
    uint32_t grace_ms = read_number(request);
    int64_t serial = read_number(request);
    if (request->bad)
        return EPROTO;
    if (number && audience == SANDBOX) {
        signal_sandbox(number);
        return 0;
    }
    if (!process)
        return ESRCH;
    if (!number)
        stop(process, BY_STOP, owns_sandbox(process) ? grace_ms : 0);
    else if (!serial || serial != process->last_signal_serial)
        send_signal(process, number, audience);
    process->last_signal_serial = serial;
    return 0;
}

// Answers with the status, the start of each stream, whether a file is missing, and for a script
// the gauges. For most commands that is all there is to ask.
int handle_wait(struct reader *request, struct buffer *reply) {
    struct process *process = read_key(request);
    uint64_t most = read_number(request);
    const char *file = read_text(request).data;
    if (request->bad || most > MAX_CHUNK_BYTES || !process)
        return process ? EPROTO : ESRCH;
    if (!process->finished)
        return NOT_YET;
    struct rusage usage;
    getrusage(RUSAGE_CHILDREN, &usage);
    put_number(reply, process->status);
    put_number(reply, process->cause);
    put_number(reply, process->started_realtime_ns);
    put_number(reply, process->duration_ms);
    put_number(reply, process->samples);
    put_number(reply, process->ready_samples);
    put_number(reply, process->blocked_samples);
    put_number(reply, process->kind == CALL ? process->cpu_us : cpu_us_of(&usage));
    put_number(reply, (process->kind == CALL ? process->max_rss_kib & INT32_MAX : usage.ru_maxrss) * 1024);
    put_number(reply, process->sinks[0].error ? process->sinks[0].error : process->sinks[1].error);
    put_text(reply, buffer_data(&process->failure), process->failure.length);
    for (int i = 0; i < 2; i++)
        output_read(&process->outputs[i], 0, most, reply);
    put_number(reply, *file && faccessat(AT_FDCWD, file, F_OK, AT_SYMLINK_NOFOLLOW | AT_EACCESS) < 0 &&
                          errno == ENOENT);
    if (process->kind == SCRIPT)
        put_readings(reply);
    return 0;
}

int handle_read_output(struct reader *request, struct buffer *reply) {
    enum { WATCHING, CONSUMING, GIVING_UP };
    struct process *process = read_key(request);
    bool is_stderr = read_number(request);
    int64_t offset = read_number(request) & INT64_MAX;
    int64_t reader = read_number(request);
    if (request->bad || !process)
        return request->bad ? EPROTO : ESRCH;
    struct output *output = &process->outputs[is_stderr];
    if (reader != WATCHING)
        output_acknowledge(output, reader == CONSUMING ? offset : -1);
    if (reader == GIVING_UP)
        return 0;
    return output_read(output, offset, MAX_CHUNK_BYTES, reply) ? 0 : NOT_YET;
}

int handle_write_input(struct reader *request, struct buffer *reply) {
    struct process *process = read_key(request);
    int64_t offset = read_number(request);
    struct text data = read_text(request);
    bool is_last = read_number(request);
    if (request->bad || !process)
        return request->bad ? EPROTO : ESRCH;
    struct input *input = &process->input;
    if (input->unsent.length > MAX_UNSENT_INPUT_BYTES)
        return NOT_YET;
    if (offset < 0 || (uint64_t)offset > input->total)
        return ERANGE;
    uint64_t repeated = input->total - offset;
    if (repeated < data.length) {
        input_write(input, data.data + repeated, data.length - repeated);
        input->total += data.length - repeated;
    }
    if (is_last)
        input_close(input);
    put_number(reply, input->total);
    return 0;
}

int handle_resize(struct reader *request, struct buffer *reply) {
    (void)reply;
    struct process *process = read_key(request);
    struct winsize size = {0};
    size.ws_row = read_number(request);
    size.ws_col = read_number(request);
    if (request->bad || !process)
        return request->bad ? EPROTO : ESRCH;
    ioctl(process->outputs[0].watch.fd, TIOCSWINSZ, &size);
    return 0;
}

int handle_release(struct reader *request, struct buffer *reply) {
    (void)reply;
    struct process *process = read_key(request);
    if (!process || !process->finished)
        return process ? EBUSY : ESRCH;
    release(process);
    return 0;
}
