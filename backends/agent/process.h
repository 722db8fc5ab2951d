// The commands of a sandbox. The node names each with a key, so starting one twice starts it once.
#pragma once

#include "output.h"

enum cause { BY_ITSELF, BY_TIMEOUT, BY_STOP };

struct process {
    struct process *next;
    char *key;
    pid_t pid;
    struct output outputs[2];
    struct sink sinks[2];
    // The child says here which step failed before the command could be executed.
    int failure_pipe;
    struct buffer failure;

    // Each is on the monotonic clock, or 0 for never.
    int64_t timeout_at_ms, warn_at_ms, kill_at_ms;
    int64_t grace_ms;
    int warning_signal;
    bool warn_all;

    enum cause cause;
    bool exited, finished;
    int status;
    int64_t started_ms, duration_ms, started_realtime_ns, run_delay_ns;
};

struct process *find_process(const char *key);
void add_process(struct process *process);
void reap_children(void);
// Acts on deadlines, and finishes the commands that have exited.
void advance_processes(void);
