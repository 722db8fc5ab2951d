// What /proc says about the sandbox's processes.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

// Orders processes by birth: the clock tick, and within one tick the pid.
struct birth {
    int64_t tick;
    pid_t pid;
};

// All that a command has started. Each command gets a cgroup namespace of its own, which its
// descendants inherit and can't leave, whatever becomes of their session or their parent.
struct family {
    // Held open, so that its number is not used again.
    int namespace;
    // If set, only what this shell has started since `since`, with the descendants of that.
    pid_t shell;
    struct birth since;
    // If set, it is instead the whole sandbox, but for the agent and `spared`.
    bool is_all;
    pid_t spared;
};

struct birth latest_birth(void);
// -1 if the process has not yet made its namespace, or has exited.
int open_family_namespace(pid_t pid);

// Returns how many threads it has. A null family is the whole sandbox, but for the agent.
int signal_family(const struct family *family, int number);
// Whether one of its threads, or its shell, is running or waiting for a CPU.
bool wants_cpu(const struct family *family);
// Whether one is held in the kernel, as by a read that waits.
bool is_blocked(const struct family *family);

// Visits each of its threads, with its process and the letter of its state.
typedef void state_visitor(pid_t pid, char state, void *context);
void for_each_state(const struct family *family, state_visitor *visit, void *context);
