// Holds a sandbox still, for a snapshot or a rest. Where a cgroup can freeze it, the node does that.
#include <signal.h>
#include <string.h>

#include "agent.h"
#include "kernel.h"
#include "process.h"

// One that waits this long in the kernel waits for a stopped one, as the parent of a vfork does.
enum { BLOCKED_PATIENCE_MS = 200 };

// Those that were stopped here, parents first. Others had stopped by themselves, and stay so.
static struct buffer stopped;
static int64_t stopping_since_ms;

static void stop_thread(pid_t pid, char state, void *at_rest) {
    bool has_waited = monotonic_ms() > stopping_since_ms + BLOCKED_PATIENCE_MS;
    if (strchr("TtZX", state))
        return;
    *(bool *)at_rest &= state == 'D' && has_waited;
    kill(pid, SIGSTOP);
    for (size_t at = 0; at < stopped.length; at += sizeof pid)
        if (!memcmp(buffer_data(&stopped) + at, &pid, sizeof pid))
            return;
    buffer_append(&stopped, &pid, sizeof pid);
}

// Children first, so that no shell finds its job stopped.
void continue_processes(void) {
    if (is_resting())
        return;
    for (size_t at = stopped.length; at > 0; at -= sizeof(pid_t)) {
        pid_t pid;
        memcpy(&pid, buffer_data(&stopped) + at - sizeof pid, sizeof pid);
        kill(pid, SIGCONT);
    }
    buffer_clear(&stopped);
    stopping_since_ms = 0;
}

// Answers whether any process runs. What it stops goes on at RESUME, or when the node goes away,
// but never during a rest.
int handle_pause(struct reader *request, struct buffer *reply) {
    bool by_signal = read_number(request), at_rest = true;
    if (request->bad)
        return EPROTO;
    for (const struct process *process = first_process(); process; process = process->next)
        at_rest &= !is_starting(process);
    if (at_rest && by_signal) {
        stopping_since_ms = stopping_since_ms ? stopping_since_ms : monotonic_ms();
        for_each_state(NULL, stop_thread, &at_rest);
    }
    if (!at_rest) {
        wake_at(monotonic_ms() + 1);
        return NOT_YET;
    }
    put_number(reply, kill(-1, 0) == 0);
    return 0;
}

int handle_resume(struct reader *request, struct buffer *reply) {
    (void)request, (void)reply;
    continue_processes();
    return 0;
}
