// The program's life as the fast half of the layer server.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { MAX_READ_BYTES = 1 << 20, LAYER_FILE_COUNT = 5 };

struct layer_files {
    int fuse;
    int tables;
    int chunks; // the folder of those that have been verified
    int python; // a packet socket
    int uses;   // a pipe that does not block
};

// Anew, if it is the first read of a chunk for a while.
enum found { MISSED, FOUND, FOUND_ANEW };

// All of the range, or a miss.
enum found read_cached(const struct layer_files *files, uint64_t table, uint64_t offset,
                       uint32_t size, char data[MAX_READ_BYTES]);
// Has the disk begin on the chunk at the offset and on the next few, each in one piece.
void read_ahead(const struct layer_files *files, uint64_t table, uint64_t offset);
// Takes the descriptors as text, in the order above.
_Noreturn void serve_layers(char **fds);
