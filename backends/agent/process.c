#include "process.h"

#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "census.h"
#include "kernel.h"

// How soon to kill again, for processes that were being forked during the last round.
enum { KILL_INTERVAL_MS = 20 };

static struct process *processes;
static bool has_children;

struct process *find_process(const char *key) {
    struct process *process = processes;
    while (process && strcmp(process->key, key))
        process = process->next;
    return process;
}

void add_process(struct process *process) {
    process->next = processes;
    processes = process;
    has_children = true;
}

void reap_children(void) {
    int status;
    pid_t pid;
    while ((pid = waitpid(-1, &status, WNOHANG | __WALL)) > 0)
        for (struct process *process = processes; process; process = process->next)
            if (process->pid == pid && !process->exited) {
                process->exited = true;
                process->status = status;
                process->duration_ms = monotonic_ms() - process->started_ms;
            }
    has_children = pid == 0;
}

static void send_signal(struct process *process, int number, bool to_all) {
    if (to_all)
        kill(-1, number);
    else if (!process->exited)
        kill(process->pid, number);
}

static void stop(struct process *process, enum cause cause, int64_t grace_ms) {
    if (process->exited || process->cause != BY_ITSELF)
        return;
    process->cause = cause;
    process->kill_at_ms = monotonic_ms() + grace_ms;
    if (grace_ms) {
        send_signal(process, SIGTERM, true);
        send_signal(process, SIGCONT, true);
    }
}

static bool is_due(int64_t *deadline_ms, int64_t now_ms) {
    if (*deadline_ms > now_ms)
        wake_at(*deadline_ms);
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
    output_end(&process->outputs[0]);
    output_end(&process->outputs[1]);
    // Network filesystems report a full disk only now.
    for (int i = 0; i < 2; i++)
        if (process->sinks[i].fd >= 0 && close(take_fd(&process->sinks[i].fd)) < 0)
            process->sinks[i].error = errno;
    process->finished = true;
}

static void advance(struct process *process, int64_t now_ms) {
    if (!process->exited && is_due(&process->warn_at_ms, now_ms))
        send_signal(process, process->warning_signal, process->warn_all);
    if (!process->exited && is_due(&process->timeout_at_ms, now_ms)) {
        process->run_delay_ns = longest_run_delay_ns();
        stop(process, BY_TIMEOUT, process->grace_ms);
    }
    // Once the script has ended nothing may run, or it could change the result.
    if (process->exited && !has_children) {
        finish(process);
    } else if (process->exited || is_due(&process->kill_at_ms, now_ms)) {
        send_signal(process, SIGKILL, true);
        wake_at(process->kill_at_ms = now_ms + KILL_INTERVAL_MS);
    }
}

void advance_processes(void) {
    int64_t now_ms = monotonic_ms();
    for (struct process *process = processes; process; process = process->next)
        if (!process->finished)
            advance(process, now_ms);
}

int handle_signal(struct reader *request, struct buffer *reply) {
    (void)reply;
    struct process *process = find_process(read_text(request).data);
    int number = read_number(request);
    bool to_all = read_number(request);
    uint32_t grace_ms = read_number(request);
    if (request->bad || !process)
        return request->bad ? EPROTO : ESRCH;
    if (number)
        send_signal(process, number, to_all);
    else
        stop(process, BY_STOP, grace_ms);
    return 0;
}

static int64_t microseconds(struct timeval time) {
    return time.tv_sec * INT64_C(1000000) + time.tv_usec;
}

// Answers with the status, and with the start of each stream, which is all of most.
int handle_wait(struct reader *request, struct buffer *reply) {
    struct process *process = find_process(read_text(request).data);
    uint64_t most = read_number(request);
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
    put_number(reply, process->run_delay_ns);
    put_number(reply, microseconds(usage.ru_utime) + microseconds(usage.ru_stime));
    put_number(reply, usage.ru_maxrss * INT64_C(1024));
    put_number(reply, process->sinks[0].error ? process->sinks[0].error : process->sinks[1].error);
    put_text(reply, buffer_data(&process->failure), process->failure.length);
    for (int i = 0; i < 2; i++)
        output_read(&process->outputs[i], 0, most, reply);
    return 0;
}

int handle_read_output(struct reader *request, struct buffer *reply) {
    struct process *process = find_process(read_text(request).data);
    bool is_stderr = read_number(request);
    uint64_t offset = read_number(request);
    if (request->bad || !process)
        return request->bad ? EPROTO : ESRCH;
    return output_read(&process->outputs[is_stderr], offset, MAX_CHUNK_BYTES, reply) ? 0 : NOT_YET;
}
