// One output stream of a command. Its first and last bytes are kept, and the middle is dropped.
#pragma once

#include "agent.h"

// A file on the host that gets a copy of one stream or both.
struct sink {
    int fd;
    int64_t limit_bytes, written_bytes;
    int error;
};

struct output {
    struct watch watch; // first, so that a watch is also its output
    struct buffer head, tail;
    size_t head_limit, tail_limit;
    uint64_t total;
    struct sink *sink;
    // A shell's streams are kept by the command that it is running.
    struct output *delegate;
    // With patience the writer waits that long for the reader, before unread bytes are dropped.
    int64_t patience_ms, stalled_since_ms;
    uint64_t acknowledged;
    // What comes after the end is from background processes. It is read and dropped, because
    // closing the pipe would kill them.
    bool ended;
};

// Returns the end of a new pipe for the command to write to, or -1.
// With `in_order`, streams that share a sink reach it in the order that they were written.
int output_open(struct output *output, bool in_order);
// Reads from a terminal or a socket instead, and owns it even if this fails.
bool output_adopt(struct output *output, int fd);
// Takes in all that has been written so far.
void output_drain(struct output *output);
// Keeps nothing after this.
void output_end(struct output *output);
// A reader has had all before `offset`, and will be back for more. With a negative one, it won't.
void output_acknowledge(struct output *output, int64_t offset);
// Lets the writer go on once the patience is over.
void output_advance(struct output *output, int64_t now_ms);
// Puts the offset of the first kept byte at or after `offset`, the bytes, and whether they are
// the last. Returns false, and puts nothing, if there are none yet.
bool output_read(const struct output *output, uint64_t offset, size_t most, struct buffer *reply);
void output_free(struct output *output);
