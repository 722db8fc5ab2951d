// Commands in a shell that lives on between them. shell.py writes all that the shell is told.
//
// The shell reads from a socket, and after each command writes a line back: a mark and the status.
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>

#include "agent.h"
#include "kernel.h"
#include "process.h"

// A shell that does not come back from an interrupt in this time is killed.
enum { INTERRUPT_PATIENCE_MS = 3000 };
// One that is silent for this long after that has lost a part of a line, and is interrupted again.
enum { CALM_PATIENCE_MS = 700 };
// A bash that is interrupted again while it runs its trap can crash.
enum { INTERRUPT_INTERVAL_MS = 150 };
enum { MAX_LINE_BYTES = 64 };

// What has been written so far stays with whoever had it. With no command, the rest is dropped.
static void route_output(struct process *shell, struct process *command) {
    for (int i = 0; i < 2; i++) {
        output_drain(&shell->outputs[i]);
        shell->outputs[i].delegate = command ? &command->outputs[i] : NULL;
    }
}

void leave_shell(struct process *command, int status) {
    struct process *shell = command->partner;
    route_output(shell, NULL);
    shell->partner = command->partner = NULL;
    mark_exited(command, status);
}

// The last interrupt may still be on its way, and would cut into the next command. So the shell
// must also answer a line that was written after it.
static void ask_if_calm(struct process *command) {
    char line[96];
    int length = snprintf(line, sizeof line, "{ command printf '\\n%" PRId64 " 0\\n' >&0; } 2>/dev/null\n",
                          -command->back_at_ms);
    input_write(&command->partner->input, line, length);
}

static void on_status_line(struct process *shell, const char *line) {
    struct process *command = shell->partner;
    int64_t mark;
    unsigned code;
    if (!command || sscanf(line, "%" SCNd64 " %u", &mark, &code) != 2)
        return;
    if (command->cause == BY_ITSELF) {
        if (mark == command->status_mark)
            leave_shell(command, (code & 0xff) << 8);
    } else if (command->back_at_ms) {
        if (mark == -command->back_at_ms)
            leave_shell(command, SIGKILL);
    } else if (mark == command->status_mark + 1) {
        // Only the answer to a later question shows that the shell is back.
        command->back_at_ms = running_ms();
        ask_if_calm(command);
    }
}

static void on_statuses(struct watch *watch) {
    struct process *shell = (struct process *)watch;
    struct buffer *line = &shell->shell_text;
    char bytes[1024];
    ssize_t count = read(watch->fd, bytes, sizeof bytes);
    for (ssize_t i = 0; i < count; i++) {
        if (bytes[i] == '\n') {
            buffer_append(line, "", 1);
            (shell->kind == SHELL ? on_status_line : on_interpreter_line)(shell, buffer_data(line));
            buffer_clear(line);
        } else if (line->length < MAX_LINE_BYTES) {
            buffer_append(line, &bytes[i], 1);
        }
    }
    if (count > 0)
        watch_again(watch);
}

bool watch_statuses(struct process *shell, int fd) {
    return watch_start(&shell->statuses, fd, EPOLLIN, on_statuses);
}

// The shell traps SIGUSR2, and gives up the rest of the command as it would at Ctrl-C.
void interrupt_shell_command(struct process *command, int64_t now_ms) {
    struct process *shell = command->partner;
    // What the shell says about the interrupt is not the command's.
    route_output(shell, NULL);
    if (command->back_at_ms && now_ms - command->back_at_ms < CALM_PATIENCE_MS) {
        ask_if_calm(command);
        return;
    }
    if (now_ms - command->interrupted_at_ms < INTERRUPT_INTERVAL_MS && command->interrupted_at_ms)
        return;
    command->interrupted_at_ms = now_ms;
    command->back_at_ms = 0;
    if (now_ms - command->stopped_at_ms < INTERRUPT_PATIENCE_MS)
        kill(shell->pid, SIGUSR2);
    else
        kill_process(shell->pid);
    input_write(&shell->input, buffer_data(&command->shell_text), command->shell_text.length);
}

// Waits its turn. Answers EPIPE if the shell has exited.
int handle_run_in_shell(struct reader *request, struct buffer *reply) {
    struct text key = read_text(request);
    struct process *command = find_process(key.data), *shell = find_process(read_text(request).data);
    if (command)
        return answer_started(command, reply);
    if (!shell || shell->kind != SHELL || shell->exited)
        return EPIPE;
    if (shell->partner)
        return NOT_YET;
    command = new_process(IN_SHELL, request);
    command->status_mark = read_number(request) & (INT64_MAX / 2);
    struct text text = read_text(request);
    struct text question = read_text(request);
    if (request->bad)
        return settle_process(command, key, EPROTO, reply);

    buffer_append(&command->shell_text, question.data, question.length);
    command->family.shell = shell->pid;
    command->family.since = latest_birth();
    command->partner = shell;
    shell->partner = command;
    route_output(shell, command);
    input_write(&shell->input, text.data, text.length);
    return settle_process(command, key, 0, reply);
}
