// Takes tables, offsets and sizes on standard input, and gives what the layer server would read.
#include <stdio.h>
#include <stdlib.h>

#include "kernel.h"
#include "layers.h"

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    struct layer_files files = {
        .tables = open(argv[1], O_RDONLY), .chunks = open(argv[2], O_PATH), .uses = -1};
    char *data = malloc(MAX_READ_BYTES);
    for (uint64_t read[3]; fread(read, sizeof read, 1, stdin);) {
        enum found found = read_cached(&files, read[0], read[1], read[2], data);
        if (found == FOUND_ANEW)
            read_ahead(&files, read[0], read[1] + read[2] - 1);
        putchar(found);
        fwrite(data, 1, found ? (uint32_t)read[2] : 0, stdout);
    }
    free(data);
    return 0;
}
