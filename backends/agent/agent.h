// The agent: pid 1 of a sandbox. It serves the node's requests over one connection at a time,
// and keeps all its state when that connection is replaced.
#pragma once

#include <sys/types.h>

#include "wire.h"

_Noreturn void run_agent(int listener, int connection, pid_t host_pid);
void put_hello(struct buffer *reply, pid_t host_pid);

// A handler returns 0 with the reply's fields, an errno, or NOT_YET to be called again later.
enum { NOT_YET = -1 };
typedef int handler(struct reader *request, struct buffer *reply);
handler handle_spawn, handle_run_in_shell, handle_connect, handle_clear, handle_call;
handler handle_wait, handle_signal, handle_read_output, handle_write_input, handle_resize,
    handle_release;
handler handle_write_file, handle_read_file, handle_list_folder, handle_stat, handle_make_entry,
    handle_set_attributes;
handler handle_pause, handle_resume, handle_rest, handle_await_dsnap, handle_answer_dsnap;
handler handle_plan;

void put_readings(struct buffer *reply);
void continue_processes(void);
// The program's other life, as a command inside a sandbox.
int run_dsnap(int argc, char **argv);
// And in a virtual machine. `line` is "serial" or "vsock". Either argument may be null.
_Noreturn void run_guest(const char *line, const char *first_plan);
extern bool is_guest;

// The most that one reply carries of a file or a stream.
enum { MAX_CHUNK_BYTES = 1 << 20 };

// A descriptor that the event loop watches, edge-triggered.
struct watch {
    int fd;
    uint32_t events;
    void (*ready)(struct watch *watch);
};

bool watch_start(struct watch *watch, int fd, uint32_t events, void (*ready)(struct watch *watch));
// Reports the descriptor again if it is still ready, after the others have had their turn.
void watch_again(struct watch *watch);
void watch_close(struct watch *watch);

int64_t monotonic_ms(void);
// Makes the loop run again by `when_ms`. It lasts for one turn.
void wake_at(int64_t when_ms);

bool is_resting(void);
// The same two for the commands' clock, which stands still while the sandbox rests.
int64_t running_ms(void);
void wake_after_running(int64_t when_ms);
