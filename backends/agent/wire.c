#include "wire.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames are little-endian");

static const char *take(struct reader *reader, size_t length) {
    if (reader->bad || (size_t)(reader->end - reader->at) < length) {
        reader->bad = true;
        return NULL;
    }
    reader->at += length;
    return reader->at - length;
}

int64_t read_number(struct reader *reader) {
    int64_t number = 0;
    const char *bytes = take(reader, sizeof number);
    if (bytes)
        memcpy(&number, bytes, sizeof number);
    return number;
}

struct text read_text(struct reader *reader) {
    uint32_t length = 0;
    const char *bytes = take(reader, sizeof length);
    if (bytes)
        memcpy(&length, bytes, sizeof length);
    const char *data = take(reader, (size_t)length + 1);
    if (data && data[length] == '\0')
        return (struct text){data, length};
    reader->bad = true;
    return (struct text){"", 0};
}

// Every buffer is bounded, so running out means that the host has. The node reports the loss.
void *allocate(size_t size) {
    void *memory = calloc(1, size ? size : 1);
    if (!memory)
        _exit(EXIT_FAILURE);
    return memory;
}

void buffer_append(struct buffer *buffer, const void *data, size_t length) {
    if (!length)
        return;
    size_t needed = buffer->length + length;
    if (buffer->start + needed > buffer->capacity) {
        if (buffer->start)
            memmove(buffer->memory, buffer_data(buffer), buffer->length);
        buffer->start = 0;
        // The slack keeps a full queue from being moved at every append.
        if (needed + needed / 4 > buffer->capacity) {
            buffer->capacity = needed + needed / 2;
            if (!(buffer->memory = realloc(buffer->memory, buffer->capacity)))
                _exit(EXIT_FAILURE);
        }
    }
    memcpy(buffer->memory + buffer->start + buffer->length, data, length);
    buffer->length = needed;
}

void buffer_consume(struct buffer *buffer, size_t length) {
    if (length >= buffer->length) {
        buffer_clear(buffer);
        return;
    }
    buffer->start += length;
    buffer->length -= length;
}

void buffer_clear(struct buffer *buffer) {
    free(buffer->memory);
    *buffer = (struct buffer){0};
}

void put_number(struct buffer *buffer, int64_t number) {
    buffer_append(buffer, &number, sizeof number);
}

void put_text(struct buffer *buffer, const void *data, size_t length) {
    uint32_t prefix = length;
    buffer_append(buffer, &prefix, sizeof prefix);
    buffer_append(buffer, data, length);
    buffer_append(buffer, "", 1);
}

void put_frame(struct buffer *buffer, uint32_t id, uint32_t code, const struct buffer *fields) {
    struct header header = {.length = fields->length, .id = id, .code = code};
    buffer_append(buffer, &header, sizeof header);
    buffer_append(buffer, buffer_data(fields), fields->length);
}

bool read_exactly(int fd, void *data, size_t length) {
    for (size_t done = 0; done < length;) {
        ssize_t count = read(fd, (char *)data + done, length - done);
        if (count == 0)
            errno = EPIPE;
        if (count > 0)
            done += count;
        else if (errno != EINTR)
            return false;
    }
    return true;
}

bool write_all(int fd, const void *data, size_t length) {
    for (size_t done = 0; done < length;) {
        ssize_t count = write(fd, (const char *)data + done, length - done);
        if (count >= 0)
            done += count;
        else if (errno != EINTR)
            return false;
    }
    return true;
}
