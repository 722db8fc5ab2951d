// Moves files in and out. Paths resolve inside the sandbox, with no more rights than its root has.
#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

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

static void put_status(struct buffer *reply, const struct stat *status) {
    put_number(reply, status->st_mode);
    put_number(reply, status->st_size);
    put_number(reply, status->st_mtim.tv_sec);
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
        put_status(reply, &status);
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
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing)
        return errno;
    if (position)
        seekdir(listing, position);
    for (struct dirent *entry; reply->length < MAX_CHUNK_BYTES && (entry = readdir(listing));) {
        struct stat status;
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..") ||
            fstatat(fd, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) < 0)
            continue;
        put_number(reply, telldir(listing));
        put_text(reply, entry->d_name, strlen(entry->d_name));
        put_status(reply, &status);
    }
    closedir(listing);
    return 0;
}
