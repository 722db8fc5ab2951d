// Frames, as wire.py writes and reads them: a header, then fields.
// A number is 8 bytes, little-endian. A string is a 4-byte length, the bytes, and a NUL.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { WIRE_VERSION = 1, MAX_FRAME_BYTES = 16 << 20 };

struct header {
    uint32_t length;  // of the fields
    uint32_t id;      // a reply repeats its request's
    uint32_t code;    // a request's verb, or a reply's errno
    uint32_t wait_ms; // how long a request may wait for its answer; 0 is for ever
};

struct text {
    const char *data; // always followed by a NUL
    size_t length;
};

// Reading past the end sets `bad` and yields zeros, so callers check once, at the end.
struct reader {
    const char *at, *end;
    bool bad;
};

int64_t read_number(struct reader *reader);
struct text read_text(struct reader *reader);

// A queue of bytes. An empty one holds no memory, which keeps an idle sandbox small.
struct buffer {
    char *memory;
    size_t start, length, capacity;
};

static inline char *buffer_data(const struct buffer *buffer) {
    return buffer->memory ? buffer->memory + buffer->start : "";
}

void *allocate(size_t size);
void buffer_append(struct buffer *buffer, const void *data, size_t length);
void buffer_consume(struct buffer *buffer, size_t length);
void buffer_clear(struct buffer *buffer);

void put_number(struct buffer *buffer, int64_t number);
void put_text(struct buffer *buffer, const void *data, size_t length);
void put_frame(struct buffer *buffer, uint32_t id, uint32_t code, const struct buffer *fields);

// Both block until all is moved, and return false with errno set if it can't be.
bool read_exactly(int fd, void *data, size_t length);
bool write_all(int fd, const void *data, size_t length);
