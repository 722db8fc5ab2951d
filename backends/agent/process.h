// The commands of a sandbox. The node names each with a key, so starting one twice starts it once,
// and the agent keeps each until the node releases it.
#pragma once

#include "census.h"
#include "input.h"
#include "output.h"

enum kind {
    COMMAND,    // what it leaves in the background lives on
    SCRIPT,     // of a batch task: when it ends, everything does
    SHELL,      // reads commands from a socket, and reports their statuses there
    IN_SHELL,   // one of those commands, which has no process of its own
    CONNECTION, // to a port on loopback: its input is sent, and what comes back is its output
    CALL,       // a FnCall: when it ends, everything does but the interpreter
    INTERPRETER, // forks calls, which it gets and reports on as a shell does
};
// Who gets a signal. OTHERS is the sandbox, but for the process itself.
enum audience { PROCESS, SANDBOX, GROUP, OTHERS };
enum cause { BY_ITSELF, BY_TIMEOUT, BY_STOP };

struct process {
    struct watch statuses; // a shell's; first, so that the watch is also the shell
    struct process *next;
    char *key; // null once released
    enum kind kind;
    pid_t pid;
    struct family family;
    struct input input;
    struct output outputs[2];
    struct sink sinks[2];
    // The child says here which step failed before the command could be executed.
    int failure_pipe;
    struct buffer failure;

    // A shell and the command that it is running point to each other. So do the interpreter's.
    struct process *partner;
    // For a shell, what it has reported. For its command, the text that asks again for a status.
    struct buffer shell_text;
    // The status that ends a command is marked with this number, or once it is stopped the next.
    int64_t status_mark;
    // When the shell answered after an interrupt. Zero while it is being interrupted.
    int64_t back_at_ms;
    int64_t interrupted_at_ms;

    // Each is on the commands' clock, or 0 for never.
    int64_t timeout_at_ms, warn_at_ms, kill_at_ms, stopped_at_ms;
    // Until then, or until it has finished, the request that started it is not answered.
    int64_t answer_at_ms;
    int64_t grace_ms, last_signal_serial;
    int warning_signal;
    enum audience warning_audience;

    enum cause cause;
    bool exited, finished;
    int status;
    int64_t cpu_us, max_rss_kib;
    int64_t started_ms, duration_ms, started_realtime_ns;
    // On the way to its timeout, how often it was looked at, wanted a CPU, and was blocked.
    int64_t sample_at_ms;
    int samples, ready_samples, blocked_samples;
};

struct process *first_process(void);
struct process *find_process(const char *key);

// The steps of every request that starts something. `new_process` reads the fields that they
// share, and `settle_process` keeps the process or frees it, and answers.
struct process *new_process(enum kind kind, struct reader *request);
int settle_process(struct process *process, struct text key, int error, struct buffer *reply);
int answer_started(const struct process *process, struct buffer *reply);
bool script_has_ended(void);
// Until it executes its command. After that it is in its cgroups.
bool is_starting(const struct process *process);

void mark_exited(struct process *process, int status);
// Stops it, and once it has finished releases it and returns true.
bool give_up(struct process *process);
void reap_children(void);
// Acts on deadlines, and finishes the commands that have exited.
void advance_processes(void);

// In hasten.c. What these kill should have been stopped, since it may leave its limits first.
void kill_process(pid_t pid);
void kill_family(const struct family *family);
// Call it before killing the whole sandbox.
void hasten_everything(void);

// In calls.c.
struct family all_but_the_interpreter(void);
// A descriptor to read the data from, or -1.
int memory_file(struct text data);
// Returns 0 or an errno, which is EPIPE if no interpreter is warm.
int fork_warm(struct process *call, const int streams[3], struct text settings);
void on_interpreter_line(struct process *interpreter, const char *line);

// In shell.c.
bool watch_statuses(struct process *shell, int fd);
void interrupt_shell_command(struct process *command, int64_t now_ms);
void leave_shell(struct process *command, int status);
