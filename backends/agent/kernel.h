// System calls that older C libraries don't wrap, with the structures of Linux's stable ABI.
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

// Calls from 424 on have the same number on every architecture.
enum {
    NR_OPEN_TREE = 428,
    NR_MOVE_MOUNT = 429,
    NR_CLONE3 = 435,
    NR_CLOSE_RANGE = 436,
    NR_OPENAT2 = 437,
    NR_MOUNT_SETATTR = 442,
    NR_LANDLOCK_CREATE_RULESET = 444,
    NR_LANDLOCK_ADD_RULE = 445,
    NR_LANDLOCK_RESTRICT_SELF = 446,
};

enum { NO_MAGIC_LINKS = 0x02, NO_SYMLINKS = 0x04 };

static inline int open_resolving(int folder, const char *path, int flags, int mode, int resolve) {
    uint64_t how[] = {flags | O_CLOEXEC, flags & O_CREAT ? mode & 07777 : 0, resolve};
    return syscall(NR_OPENAT2, folder, path, how, sizeof how);
}

static inline void close_keeping_errno(int *fd) {
    int saved = errno;
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    errno = saved;
}

// A descriptor that is closed when it goes out of scope.
#define scoped_fd __attribute__((cleanup(close_keeping_errno))) int

static inline int take_fd(int *fd) {
    int taken = *fd;
    *fd = -1;
    return taken;
}
