#include "paths.h"

#include <dirent.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "kernel.h"

static int make_prefix(const char *path, size_t length, int resolve, uid_t uid, gid_t gid) {
    char names[PATH_MAX], *rest;
    if (length >= sizeof names)
        return errno = ENAMETOOLONG, -1;
    *(char *)mempcpy(names, path, length) = '\0';
    scoped_fd folder = open_resolving(AT_FDCWD, names, O_PATH | O_DIRECTORY, 0, resolve);
    if (folder >= 0)
        return 0;
    folder = open(path[0] == '/' ? "/" : ".", O_PATH | O_CLOEXEC);
    for (char *name = strtok_r(names, "/", &rest); name; name = strtok_r(NULL, "/", &rest)) {
        int next = open_resolving(folder, name, O_PATH | O_DIRECTORY, 0, resolve);
        if (next < 0 && errno == ENOENT) {
            if (mkdirat(folder, name, 0777) == 0) {
                if (uid != (uid_t)-1 && fchownat(folder, name, uid, gid, AT_SYMLINK_NOFOLLOW) < 0)
                    return -1;
            } else if (errno != EEXIST) {
                return -1;
            }
            next = open_resolving(folder, name, O_PATH | O_DIRECTORY, 0, resolve);
        }
        if (next < 0)
            return -1;
        close(folder);
        folder = next;
    }
    return 0;
}

int make_folders(const char *path, int resolve, uid_t uid, gid_t gid) {
    return make_prefix(path, strlen(path), resolve, uid, gid);
}

int make_parents(const char *path, int resolve, uid_t uid, gid_t gid) {
    const char *slash = strrchr(path, '/');
    return slash && slash != path ? make_prefix(path, slash - path, resolve, uid, gid) : 0;
}

int refuse_proc(int fd) {
    struct statfs filesystem;
    if (fstatfs(fd, &filesystem) < 0)
        return -1;
    return filesystem.f_type == PROC_SUPER_MAGIC ? (errno = EACCES, -1) : 0;
}

int open_regular(const char *path, int flags, int mode, int resolve) {
    scoped_fd fd = open_resolving(AT_FDCWD, path, flags | O_NONBLOCK | O_NOCTTY, mode, resolve);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0 || refuse_proc(fd) < 0)
        return -1;
    if (!S_ISREG(status.st_mode))
        return errno = S_ISDIR(status.st_mode) ? EISDIR : ENXIO, -1;
    return take_fd(&fd);
}

// Past this depth a folder is moved to the top, to be emptied by a later pass. That bounds the
// stack and the open descriptors, however deep a sandbox nested its folders.
enum { MAX_DEPTH = 32 };

static int empty_folder(int parent, const char *name, int top, int depth);

static int remove_entry(int folder, const char *name, bool maybe_file, int top, int depth) {
    if (maybe_file) {
        if (unlinkat(folder, name, 0) == 0 || errno == ENOENT)
            return 0;
        if (errno != EISDIR)
            return -1;
    }
    if (depth > MAX_DEPTH) {
        static unsigned long moved;
        char new_name[32];
        do
            snprintf(new_name, sizeof new_name, "deep.%lu", moved++);
        while (faccessat(top, new_name, F_OK, 0) == 0);
        return renameat(folder, name, top, new_name);
    }
    while (unlinkat(folder, name, AT_REMOVEDIR) < 0 && errno != ENOENT)
        if (errno != ENOTEMPTY || empty_folder(folder, name, top, depth) < 0)
            return -1;
    return 0;
}

// Without readdir, which takes three more system calls and fresh pages for each folder.
static int empty_folder(int parent, const char *name, int top, int depth) {
    scoped_fd fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    _Alignas(struct dirent64) char entries[2048];
    int removed = 0;
    ssize_t length = -1;
    while (fd >= 0 && (length = syscall(SYS_getdents64, fd, entries, sizeof entries)) > 0)
        for (ssize_t at = 0; at < length;) {
            const struct dirent64 *entry = (void *)(entries + at);
            at += entry->d_reclen;
            if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, ".."))
                continue;
            if (remove_entry(fd, entry->d_name, entry->d_type != DT_DIR, depth ? top : fd, depth + 1) < 0)
                return -1;
            removed++;
        }
    return length < 0 ? -1 : removed ? 0 : (errno = ENOTEMPTY, -1);
}

int remove_tree(const char *path) {
    // So it is freed only at the close, and not while its parent is locked. Freeing may wait for the disk.
    scoped_fd held = open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    return remove_entry(AT_FDCWD, path, true, -1, 0);
}
