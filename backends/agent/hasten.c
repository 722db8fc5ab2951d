// Even a killed process needs a CPU to die. While latency-sensitive sandboxes run, a best-effort
// one may get none for minutes, so what is about to be killed first moves out of its class.
#include <signal.h>
#include <stdio.h>

#include "kernel.h"
#include "plan.h"
#include "process.h"

static int64_t members_slot = -1, rivals_slot = -1;

int step_hasten_ends(const struct step *step) {
    members_slot = step->a;
    rivals_slot = step->b;
    return 0;
}

// Moving takes a lock that the whole host waits for, so it is done only if there are rivals.
static bool has_rivals(void) {
    char count = '?';
    return slot_fd(members_slot) >= 0 &&
           (pread(slot_fd(rivals_slot), &count, 1, 0) != 1 || count != '0');
}

// One that has begun to exit can't be moved, so the kill comes second.
static void move_and_kill(pid_t pid, char state, void *previous) {
    (void)state;
    if (pid == *(pid_t *)previous)
        return;
    *(pid_t *)previous = pid;
    char text[16];
    write_all(slot_fd(members_slot), text, snprintf(text, sizeof text, "%d", pid));
    kill(pid, SIGKILL);
}

void kill_process(pid_t pid) {
    if (has_rivals())
        move_and_kill(pid, 0, &(pid_t){0});
    else
        kill(pid, SIGKILL);
}

void kill_family(const struct family *family) {
    if (has_rivals())
        for_each_state(family, move_and_kill, &(pid_t){0});
    else
        signal_family(family, SIGKILL);
}

void hasten_everything(void) {
    if (has_rivals() && kill(-1, SIGSTOP) == 0)
        for_each_state(NULL, move_and_kill, &(pid_t){0});
}
