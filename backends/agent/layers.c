// The layer server's fast half. It takes every FUSE request, answers the reads whose chunks are
// in the cache, and passes all else on, unparsed, to the Python half in fsmount/server/.
//
// It keeps no state. A file's handle is the offset of its layer's table in a shared memory file:
// the number of chunks, then the offset at which each ends, then the digest of each.
#include <inttypes.h>
#include <linux/fuse.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/uio.h>

#include "kernel.h"
#include "layers.h"
#include "wire.h"

// A thread is busy while its read waits for the disk.
enum { THREADS = 16, DIGEST_BYTES = sizeof "sha256:" - 1 + 64 };

static bool read_at(int fd, void *data, size_t length, uint64_t offset) {
    return offset <= INT64_MAX && pread(fd, data, length, offset) == (ssize_t)length;
}

struct chunk {
    uint64_t index, start, end;
    char digest[DIGEST_BYTES + 1];
};

// Whatever the table holds, the chunk that is found contains the offset.
static bool find_chunk(int tables, uint64_t table, uint64_t offset, struct chunk *chunk) {
    uint64_t count, end;
    if (!read_at(tables, &count, sizeof count, table) || count > UINT32_MAX)
        return false;
    uint64_t ends = table + sizeof count, digests = ends + count * sizeof end;
    *chunk = (struct chunk){0};
    for (uint64_t high = count; chunk->index < high;) {
        uint64_t middle = (chunk->index + high) / 2;
        if (!read_at(tables, &end, sizeof end, ends + middle * sizeof end))
            return false;
        if (end <= offset)
            chunk->index = middle + 1, chunk->start = end;
        else
            high = middle, chunk->end = end;
    }
    return chunk->index < count &&
           read_at(tables, chunk->digest, DIGEST_BYTES, digests + chunk->index * DIGEST_BYTES) &&
           !strchr(chunk->digest, '/');
}

// For the order of eviction and for reading ahead. Nobody waits for it, and it may be lost.
static void note_use(int uses, uint64_t table, const struct chunk *chunk) {
    uint64_t use[] = {table, chunk->index};
    write_all(uses, use, sizeof use);
}

bool read_cached(const struct layer_files *files, uint64_t table, uint64_t offset, uint32_t size,
                 char data[MAX_READ_BYTES]) {
    if (size > MAX_READ_BYTES)
        return false;
    for (uint32_t done = 0; done < size;) {
        struct chunk chunk;
        if (!find_chunk(files->tables, table, offset, &chunk))
            return false;
        char name[DIGEST_BYTES + 24];
        snprintf(name, sizeof name, "%s.%" PRIu64, chunk.digest, chunk.end - chunk.start);
        uint32_t length = chunk.end - offset < size - done ? chunk.end - offset : size - done;
        scoped_fd file = openat(files->chunks, name, O_RDONLY | O_CLOEXEC);
        if (file < 0 || !read_at(file, data + done, length, offset - chunk.start))
            return false;
        note_use(files->uses, table, &chunk);
        done += length;
        offset += length;
    }
    return true;
}

static void *serve(void *context) {
    const struct layer_files *files = context;
    char *data = allocate(MAX_READ_BYTES);
    union {
        struct {
            struct fuse_in_header header;
            struct fuse_read_in read;
        };
        char room[FUSE_MIN_READ_BUFFER];
    } request;
    for (;;) {
        ssize_t length = read(files->fuse, &request, sizeof request);
        // ENOENT means that a request was withdrawn, here and when it is answered.
        if (length < 0 && (errno == ENOENT || errno == EINTR))
            continue;
        if (length < (ssize_t)sizeof request.header)
            _exit(EXIT_FAILURE);
        const struct fuse_read_in *asked = &request.read;
        if (request.header.opcode == FUSE_READ &&
            length >= (ssize_t)(sizeof request.header + sizeof *asked) &&
            read_cached(files, asked->fh, asked->offset, asked->size, data)) {
            struct fuse_out_header header = {.len = sizeof header + asked->size,
                                             .unique = request.header.unique};
            struct iovec reply[] = {{&header, sizeof header}, {data, asked->size}};
            if (writev(files->fuse, reply, 2) < 0 && errno != ENOENT)
                _exit(EXIT_FAILURE);
        } else if (!write_all(files->python, &request, length)) {
            _exit(EXIT_FAILURE);
        }
    }
    return NULL;
}

_Noreturn void serve_layers(char **fds) {
    static struct layer_files files;
    files = (struct layer_files){atoi(fds[0]), atoi(fds[1]), atoi(fds[2]), atoi(fds[3]),
                                 atoi(fds[4])};
    prctl(PR_SET_NAME, "dsec-layers");
    pthread_t thread;
    for (int count = 0; count < THREADS; count++)
        if (pthread_create(&thread, NULL, serve, &files))
            _exit(EXIT_FAILURE);
    // Nothing is ever sent this way, so it returns when the other half has gone.
    char nothing;
    _exit(read_exactly(files.python, &nothing, 1));
}
