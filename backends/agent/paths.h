// Walks through trees that a sandbox may have shaped. All return -1 and set errno on failure.
#pragma once

#include <sys/types.h>

// `resolve` is NO_SYMLINKS or NO_MAGIC_LINKS. What is made belongs to `uid` and `gid`, or with
// -1 to the caller.
int make_folders(const char *path, int resolve, uid_t uid, gid_t gid);
int make_parents(const char *path, int resolve, uid_t uid, gid_t gid);

// Fails for a file of /proc, which could show or change the caller itself.
int refuse_proc(int fd);

// Opens a regular file outside /proc, and nothing else. No pipe can block the caller.
int open_regular(const char *path, int flags, int mode, int resolve);

// Follows no symlink, and takes any depth. A missing path is no error.
int remove_tree(const char *path);
