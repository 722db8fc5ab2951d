// What is on its way to a command's standard input.
#pragma once

#include "agent.h"

struct input {
    struct watch watch; // first, so that a watch is also its input
    struct buffer unsent;
    // How much the node has given, by which a repeat is told from what is new.
    uint64_t total;
    bool closing;
};

// Owns `fd` even if it fails.
bool input_adopt(struct input *input, int fd);
void input_write(struct input *input, const char *data, size_t length);
// The command sees the end of the file once it has read the rest.
void input_close(struct input *input);
void input_free(struct input *input);
