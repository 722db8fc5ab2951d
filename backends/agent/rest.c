// A pause that lasts: the commands' clock stands still, and no new one starts. It is kept here,
// with the node's note of why, so that it outlives the node's daemon and needs no disk.
#include "agent.h"
#include "kernel.h"
#include "process.h"

// Zero while the sandbox runs.
static int64_t note;
static int64_t resting_since_ms, rested_ms;

bool is_resting(void) {
    return note;
}

int64_t running_ms(void) {
    return (note ? resting_since_ms : monotonic_ms()) - rested_ms;
}

void wake_after_running(int64_t when_ms) {
    if (!note)
        wake_at(when_ms + rested_ms);
}

static void put_rest(struct buffer *reply) {
    put_number(reply, note);
    put_number(reply, rested_ms);
    put_number(reply, note ? monotonic_ms() - resting_since_ms : 0);
}

// A note above zero begins a rest or renames it, zero ends it, and one below only asks.
// Answers ESHUTDOWN if a batch task is on its way out.
int handle_rest(struct reader *request, struct buffer *reply) {
    int64_t wanted = read_number(request);
    if (request->bad)
        return EPROTO;
    const struct process *script = find_process("");
    if (wanted > 0 && !note) {
        if (script && (script->exited || script->cause != BY_ITSELF))
            return ESHUTDOWN;
        resting_since_ms = monotonic_ms();
    }
    if (!wanted && note) {
        rested_ms += monotonic_ms() - resting_since_ms;
        note = 0;
        continue_processes();
    }
    note = wanted > 0 ? wanted : note;
    put_rest(reply);
    return 0;
}
