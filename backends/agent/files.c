// Moves files in and out. Paths resolve inside the sandbox, with no more rights than its root has.
#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "agent.h"
#include "kernel.h"
#include "paths.h"

// Writes a chunk at an offset. The chunk at 0 makes the file and its folders, or empties it.
int handle_write_file(struct reader *request, struct buffer *reply) {
    (void)reply;
    const char *path = read_text(request).data;
    int64_t offset = read_number(request);
    int mode = read_number(request);
    uid_t uid = read_number(request);
    gid_t gid = read_number(request);
    struct text data = read_text(request);
    if (request->bad)
        return EPROTO;
    scoped_fd fd = open_regular(path, O_WRONLY | (offset ? 0 : O_TRUNC), 0, NO_MAGIC_LINKS);
    if (fd < 0 && errno == ENOENT && !offset) {
        if (make_parents(path, NO_MAGIC_LINKS, uid, gid) < 0)
            return errno;
        fd = open_regular(path, O_WRONLY | O_CREAT | O_TRUNC, mode, NO_MAGIC_LINKS);
        if (fd >= 0 && uid != geteuid() && fchown(fd, uid, gid) < 0)
            return errno;
    }
    if (fd < 0 || lseek(fd, offset, SEEK_SET) < 0 || !write_all(fd, data.data, data.length))
        return errno;
    return close(take_fd(&fd)) < 0 ? errno : 0;
}

static void put_status(struct buffer *reply, const struct stat *status, int folder,
                       const char *name) {
    put_number(reply, status->st_mode);
    put_number(reply, status->st_size);
    // Nanoseconds in 64 bits end in the year 2262.
    const int64_t most_s = INT64_MAX / 1000000000 - 1, seconds = status->st_mtim.tv_sec;
    int64_t bounded_s = seconds > most_s ? most_s : seconds < -most_s ? -most_s : seconds;
    put_number(reply, bounded_s * 1000000000 + status->st_mtim.tv_nsec);
    put_number(reply, status->st_uid);
    put_number(reply, status->st_gid);
    char target[PATH_MAX];
    ssize_t length = S_ISLNK(status->st_mode) ? readlinkat(folder, name, target, sizeof target) : 0;
    put_text(reply, target, length > 0 ? length : 0);
}

int handle_read_file(struct reader *request, struct buffer *reply) {
    const char *path = read_text(request).data;
    int64_t offset = read_number(request);
    bool follow = read_number(request);
    if (request->bad)
        return EPROTO;
    scoped_fd fd = open_regular(path, O_RDONLY | (follow ? 0 : O_NOFOLLOW), 0, NO_MAGIC_LINKS);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0)
        return errno;
    char *chunk = allocate(MAX_CHUNK_BYTES);
    ssize_t count = pread(fd, chunk, MAX_CHUNK_BYTES, offset);
    int error = count < 0 ? errno : 0;
    if (!error) {
        put_status(reply, &status, fd, "");
        put_text(reply, chunk, count);
    }
    free(chunk);
    return error;
}

// Answers with entries, each after the position from which to go on. None means the end.
int handle_list_folder(struct reader *request, struct buffer *reply) {
    const char *path = read_text(request).data;
    int64_t position = read_number(request);
    if (request->bad)
        return EPROTO;
    int fd = open_resolving(AT_FDCWD, path, O_RDONLY | O_DIRECTORY, 0, NO_MAGIC_LINKS);
    DIR *listing = fd < 0 || refuse_proc(fd) < 0 ? NULL : fdopendir(fd);
    if (!listing) {
        close_keeping_errno(&fd);
        return errno;
    }
    if (position)
        seekdir(listing, position);
    for (struct dirent *entry; reply->length < MAX_CHUNK_BYTES && (entry = readdir(listing));) {
        struct stat status;
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..") ||
            fstatat(fd, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) < 0)
            continue;
        put_number(reply, telldir(listing));
        put_text(reply, entry->d_name, strlen(entry->d_name));
        put_status(reply, &status, fd, entry->d_name);
    }
    closedir(listing);
    return 0;
}

static int open_entry(const char *path, bool follow) {
    int flags = O_PATH | (follow ? 0 : O_NOFOLLOW);
    scoped_fd fd = open_resolving(AT_FDCWD, path, flags, 0, NO_MAGIC_LINKS);
    return fd < 0 || refuse_proc(fd) < 0 ? -1 : take_fd(&fd);
}

// Most calls that take a path have no form that takes an O_PATH descriptor.
struct alias {
    char path[32];
};

static struct alias alias_of(int fd) {
    struct alias alias;
    snprintf(alias.path, sizeof alias.path, "/proc/self/fd/%d", fd);
    return alias;
}

int handle_stat(struct reader *request, struct buffer *reply) {
    const char *path = read_text(request).data;
    bool follow = read_number(request);
    if (request->bad)
        return EPROTO;
    scoped_fd fd = open_entry(path, follow);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0)
        return errno;
    put_status(reply, &status, fd, "");
    return 0;
}

static int open_parent(const char *path, const char **name) {
    char parent[PATH_MAX];
    const char *slash = strrchr(path, '/');
    if (!slash || slash - path >= PATH_MAX - 1)
        return errno = slash ? ENAMETOOLONG : EINVAL, -1;
    *(char *)mempcpy(parent, path, slash + 1 - path) = '\0';
    *name = slash + 1;
    return open_entry(parent, true);
}

// Makes a folder, or a link in the place of whatever file is there.
int handle_make_entry(struct reader *request, struct buffer *reply) {
    (void)reply;
    enum { FOLDER, SYMLINK, HARD_LINK };
    const char *path = read_text(request).data, *name;
    int64_t kind = read_number(request);
    const char *target = read_text(request).data;
    uid_t uid = read_number(request);
    gid_t gid = read_number(request);
    if (request->bad)
        return EPROTO;
    if (kind == FOLDER)
        return make_folders(path, NO_MAGIC_LINKS, uid, gid) < 0 ? errno : 0;
    scoped_fd original = kind == HARD_LINK ? open_entry(target, false) : -1;
    if ((kind == HARD_LINK && original < 0) || make_parents(path, NO_MAGIC_LINKS, uid, gid) < 0)
        return errno;
    scoped_fd parent = open_parent(path, &name);
    if (parent < 0 || (unlinkat(parent, name, 0) < 0 && errno != ENOENT))
        return errno;
    if (kind == HARD_LINK)
        return linkat(AT_FDCWD, alias_of(original).path, parent, name, AT_SYMLINK_FOLLOW) ? errno : 0;
    if (symlinkat(target, parent, name) < 0)
        return errno;
    return fchownat(parent, name, uid, gid, AT_SYMLINK_NOFOLLOW) < 0 ? errno : 0;
}

// A negative mode or id, and the lowest time, leave that attribute as it is.
int handle_set_attributes(struct reader *request, struct buffer *reply) {
    (void)reply;
    const char *path = read_text(request).data;
    bool follow = read_number(request);
    int64_t mode = read_number(request);
    int64_t mtime_ns = read_number(request);
    int64_t uid = read_number(request);
    int64_t gid = read_number(request);
    struct text capabilities = read_text(request);
    if (request->bad)
        return EPROTO;
    scoped_fd fd = open_entry(path, follow);
    struct alias alias = alias_of(fd);
    // In this order, since a change of owner clears setuid bits and capabilities.
    if (fd < 0 || ((uid >= 0 || gid >= 0) && fchownat(fd, "", uid, gid, AT_EMPTY_PATH) < 0) ||
        (mode >= 0 && chmod(alias.path, mode) < 0) ||
        (capabilities.length &&
         setxattr(alias.path, "security.capability", capabilities.data, capabilities.length, 0)))
        return errno;
    if (mtime_ns == INT64_MIN)
        return 0;
    int64_t nanoseconds = (mtime_ns % 1000000000 + 1000000000) % 1000000000;
    int64_t seconds = mtime_ns / 1000000000 - (mtime_ns % 1000000000 < 0);
    struct timespec times[] = {{0, UTIME_OMIT}, {seconds, nanoseconds}};
    return utimensat(AT_FDCWD, alias.path, times, 0) < 0 ? errno : 0;
}
