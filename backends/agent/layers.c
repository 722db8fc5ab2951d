// The layer server's fast half. It takes every FUSE request, answers the reads whose chunks are
// in the cache, and passes all else on, unparsed, to the Python half in fsmount/server/.
//
// No answer depends on its own state. A file's handle is the offset of its layer's table in a
// shared memory file: the number of chunks, the offset at which each ends, and the digest of each.
#include <inttypes.h>
#include <linux/fuse.h>
#include <linux/openat2.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>

#include "kernel.h"
#include "layers.h"
#include "wire.h"

// A thread is busy while its read waits for the disk.
enum { THREADS = 16, DIGEST_BYTES = sizeof "sha256:" - 1 + 64 };

static bool read_at(int fd, void *data, size_t length, uint64_t offset) {
    return offset <= INT64_MAX && pread(fd, data, length, offset) == (ssize_t)length;
}

static uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

// One thread takes the requests and answers them, since waking another costs more than most do.
// It hands over before it waits for the disk or for Python, and when requests queue up.
static pthread_mutex_t lead = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool is_leading;

static void hand_over(void) {
    if (is_leading)
        pthread_mutex_unlock(&lead);
    is_leading = false;
}

static int open_chunk(int folder, const char *name) {
    struct open_how how = {.flags = O_RDONLY | O_CLOEXEC, .resolve = RESOLVE_CACHED};
    if (is_leading) {
        int file = syscall(SYS_openat2, folder, name, &how, sizeof how);
        if (file >= 0 || errno == ENOENT)
            return file;
    }
    hand_over();
    return openat(folder, name, how.flags);
}

static bool read_chunk(int file, char *data, size_t length, uint64_t offset) {
    struct iovec part = {data, length};
    if (is_leading && offset <= INT64_MAX &&
        preadv2(file, &part, 1, offset, RWF_NOWAIT) == (ssize_t)length)
        return true;
    hand_over();
    return read_at(file, data, length, offset);
}

// So many of a table's offsets cost no more to read than one.
enum { ENDS_AT_ONCE = 256 };
// Past the chunk that was read. Only those in the cache count, which somebody has wanted before.
enum { CHUNKS_AHEAD = 3 };

struct chunk {
    uint64_t index, start, end;
    char name[DIGEST_BYTES + 24];
};

// Whatever the table holds, the chunk that is found contains the offset.
static bool find_chunk(int tables, uint64_t table, uint64_t offset, struct chunk *chunk) {
    uint64_t count, near[ENDS_AT_ONCE], first_near = 0, end;
    if (!read_at(tables, &count, sizeof count, table) || count > UINT32_MAX)
        return false;
    uint64_t ends = table + sizeof count, digests = ends + count * sizeof end;
    *chunk = (struct chunk){0};
    bool is_near = false;
    for (uint64_t high = count; chunk->index < high;) {
        uint64_t middle = (chunk->index + high) / 2, left = high - chunk->index;
        if (!is_near && left <= ENDS_AT_ONCE) {
            is_near = true, first_near = chunk->index;
            if (!read_at(tables, near, left * sizeof end, ends + first_near * sizeof end))
                return false;
        }
        if (is_near)
            end = near[middle - first_near];
        else if (!read_at(tables, &end, sizeof end, ends + middle * sizeof end))
            return false;
        if (end <= offset)
            chunk->index = middle + 1, chunk->start = end;
        else
            high = middle, chunk->end = end;
    }
    if (chunk->index >= count ||
        !read_at(tables, chunk->name, DIGEST_BYTES, digests + chunk->index * DIGEST_BYTES))
        return false;
    snprintf(chunk->name + DIGEST_BYTES, sizeof chunk->name - DIGEST_BYTES, ".%" PRIu64,
             chunk->end - chunk->start);
    return !strchr(chunk->name, '/');
}

// Which chunks have had something done for them lately. It may err either way.
enum { RECENT_BITS = 10, RECENT_NS = 250 * 1000 * 1000 };
typedef _Atomic uint64_t recent_chunks[1 << RECENT_BITS];

static bool is_new(recent_chunks recent, uint64_t table, const struct chunk *chunk) {
    uint64_t period = now_ns() / RECENT_NS;
    uint64_t hash = (table << 16 ^ chunk->index) * 0x9E3779B97F4A7C15; // Fibonacci hashing
    return atomic_exchange(&recent[hash >> (64 - RECENT_BITS)], hash + period) != hash + period;
}

// The thread's last chunk, which the next read most often lies in too. It is closed before the
// thread sleeps, so that it takes no room once it has left the cache.
static _Thread_local struct {
    uint64_t table;
    struct chunk chunk;
    int file;
} last = {.file = -1};

static void close_last(void) {
    if (last.file >= 0)
        close(last.file);
    last.file = -1;
}

static bool move_to_chunk(const struct layer_files *files, uint64_t table, uint64_t offset) {
    if (last.file >= 0 && last.table == table && last.chunk.start <= offset &&
        offset < last.chunk.end)
        return true;
    close_last();
    if (!find_chunk(files->tables, table, offset, &last.chunk))
        return false;
    last.table = table;
    last.file = open_chunk(files->chunks, last.chunk.name);
    return true;
}

enum found read_cached(const struct layer_files *files, uint64_t table, uint64_t offset,
                       uint32_t size, char data[MAX_READ_BYTES]) {
    static recent_chunks used;
    if (size > MAX_READ_BYTES)
        return MISSED;
    enum found found = FOUND;
    for (uint32_t done = 0; done < size;) {
        if (!move_to_chunk(files, table, offset))
            return MISSED;
        const struct chunk *chunk = &last.chunk;
        // Before a miss too, since Python notes the reads that it is passed.
        bool is_news = is_new(used, table, chunk);
        uint32_t length = chunk->end - offset < size - done ? chunk->end - offset : size - done;
        if (last.file < 0 || !read_chunk(last.file, data + done, length, offset - chunk->start)) {
            close_last();
            return MISSED;
        }
        if (is_news) {
            // For the order of eviction and for prefetching. Nobody waits, and it may be lost.
            uint64_t use[] = {table, chunk->index};
            write_all(files->uses, use, sizeof use);
            found = FOUND_ANEW;
        }
        done += length;
        offset += length;
    }
    return found;
}

void read_ahead(const struct layer_files *files, uint64_t table, uint64_t offset) {
    static recent_chunks asked;
    struct chunk chunk;
    for (int count = 0; count <= CHUNKS_AHEAD && find_chunk(files->tables, table, offset, &chunk);
         count++, offset = chunk.end) {
        if (!is_new(asked, table, &chunk))
            continue;
        scoped_fd file = openat(files->chunks, chunk.name, O_RDONLY | O_CLOEXEC);
        if (file < 0)
            return;
        posix_fadvise(file, 0, 0, POSIX_FADV_WILLNEED);
    }
}

// A reader of many files asks again within microseconds, which is less than it takes to wake an
// idle CPU. So while requests come that fast, the leader polls, and yields to any other thread.
static ssize_t take_request(int fuse, void *request, size_t room) {
    enum { POLL_NS = 150 * 1000, MAX_QUEUED = 4 };
    // Only the leader touches these.
    static bool is_brisk;
    static unsigned queued_count;
    if (!is_leading) {
        close_last();
        pthread_mutex_lock(&lead);
        is_leading = true;
    }
    uint64_t start_ns = now_ns();
    ssize_t length;
    queued_count++;
    while ((length = read(fuse, request, room)) < 0 && errno == EAGAIN) {
        queued_count = 0;
        if (is_brisk && now_ns() - start_ns < POLL_NS) {
            sched_yield();
        } else {
            close_last();
            poll(&(struct pollfd){.fd = fuse, .events = POLLIN}, 1, -1);
        }
    }
    int error = errno;
    is_brisk = now_ns() - start_ns < 2 * POLL_NS;
    if (queued_count >= MAX_QUEUED)
        hand_over();
    errno = error;
    return length;
}

static bool pass_on(int python, const void *request, ssize_t length) {
    if (send(python, request, length, MSG_DONTWAIT) == length)
        return true;
    hand_over();
    return write_all(python, request, length);
}

static void *serve(void *context) {
    const struct layer_files *files = context;
    // On a page's start: some AMD processors copy pages slowly to where malloc would put it.
    char *data = aligned_alloc(getpagesize(), MAX_READ_BYTES);
    if (!data)
        _exit(EXIT_FAILURE);
    union {
        struct {
            struct fuse_in_header header;
            struct fuse_read_in read;
        };
        char room[FUSE_MIN_READ_BUFFER];
    } request;
    for (;;) {
        ssize_t length = take_request(files->fuse, &request, sizeof request);
        // ENOENT means that a request was withdrawn, here and when it is answered.
        if (length < 0 && (errno == ENOENT || errno == EINTR))
            continue;
        if (length < (ssize_t)sizeof request.header)
            _exit(EXIT_FAILURE);
        const struct fuse_read_in *asked = &request.read;
        enum found found = MISSED;
        if (request.header.opcode == FUSE_READ &&
            length >= (ssize_t)(sizeof request.header + sizeof *asked))
            found = read_cached(files, asked->fh, asked->offset, asked->size, data);
        if (found) {
            struct fuse_out_header header = {.len = sizeof header + asked->size,
                                             .unique = request.header.unique};
            struct iovec reply[] = {{&header, sizeof header}, {data, asked->size}};
            if (writev(files->fuse, reply, 2) < 0 && errno != ENOENT)
                _exit(EXIT_FAILURE);
            if (found == FOUND_ANEW) {
                hand_over();
                read_ahead(files, asked->fh, asked->offset + asked->size - 1);
            }
        } else if (!pass_on(files->python, &request, length)) {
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
    if (fcntl(files.fuse, F_SETFL, O_NONBLOCK) < 0)
        _exit(EXIT_FAILURE);
    pthread_t thread;
    for (int count = 0; count < THREADS; count++)
        if (pthread_create(&thread, NULL, serve, &files))
            _exit(EXIT_FAILURE);
    // Nothing is ever sent this way, so it returns when the other half has gone.
    char nothing;
    _exit(read_exactly(files.python, &nothing, 1));
}
