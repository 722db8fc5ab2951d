// Copies a sandbox's writable layer out: an index of its entries, and their contents in one file.
// It follows no symlink and opens only folders and regular files. `writable_layer.py` reads it.
#include <dirent.h>
#include <fnmatch.h>
#include <limits.h>
#include <search.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "kernel.h"
#include "plan.h"

enum { MAX_DEPTH = 256, BLOCK_BYTES = 4096, NO_RULE = -1, NO_CONTENT = -1, NO_CROSSING = 0x01 };
// The node daemon holds each entry's path, symlink and attributes in memory, and hard links repeat
// them at no cost to the sandbox. There is this much room for each entry that is allowed.
enum { HELD_BYTES_PER_ENTRY = 256, SPARE_HELD_BYTES = 1 << 20 };

struct copy {
    const struct step *step;
    // Globs of what is dropped, whose contents are not copied.
    const char *rules, *rules_end;
    struct buffer index;
    const char *names[MAX_DEPTH];
};

// One folder, in the writable layer and as the sandbox sees it. Either may be missing.
struct place {
    int upper, merged;
    int depth, rule;
    // It is or lies in a renamed folder of a lower layer, so all that shows in it is copied.
    bool renamed;
};

struct linked {
    dev_t device;
    ino_t inode;
    int64_t offset;
};

// These span the steps of one plan.
static int64_t counted_bytes, counted_entries, held_bytes, contents_end;
static void *linked_files;

// Matches the glob's names one by one. `**` stands for any number of them.
static bool matches(const char *glob, const char *const *names, int count) {
    const char *after_stars = NULL;
    for (int at = 0, resume = 0; *glob || at < count;) {
        char part[2 * PATH_MAX];
        size_t length = strcspn(glob, "/");
        const char *next = glob + length + (glob[length] == '/');
        if (length >= sizeof part)
            return false;
        *(char *)mempcpy(part, glob, length) = '\0';
        if (!strcmp(part, "**"))
            glob = after_stars = next, resume = at;
        else if (length && at < count && fnmatch(part, names[at], FNM_PERIOD) == 0)
            glob = next, at++;
        else if (after_stars && resume < count)
            glob = after_stars, at = ++resume;
        else
            return false;
    }
    return true;
}

static int find_rule(const struct copy *copy, int depth) {
    int number = 0;
    for (const char *glob = copy->rules; glob < copy->rules_end; glob += strlen(glob) + 1, number++)
        if (matches(glob, copy->names, depth))
            return number;
    return NO_RULE;
}

static int count_bytes(const struct copy *copy, int64_t size) {
    if (size > copy->step->b - counted_bytes)
        return errno = EFBIG, -1;
    counted_bytes += size;
    return 0;
}

static int count_held(const struct copy *copy, int64_t size) {
    held_bytes += size;
    if ((held_bytes - SPARE_HELD_BYTES) / HELD_BYTES_PER_ENTRY > copy->step->c)
        return errno = E2BIG, -1;
    return 0;
}

static int compare_linked(const void *left, const void *right) {
    const struct linked *a = left, *b = right;
    if (a->device != b->device)
        return a->device < b->device ? -1 : 1;
    return (a->inode > b->inode) - (a->inode < b->inode);
}

// Holes are skipped, and a filesystem that can share blocks does.
static int copy_range(int from, int to, off_t base, off_t size) {
    for (off_t at = 0; at < size;) {
        if ((at = lseek(from, at, SEEK_DATA)) < 0)
            return errno == ENXIO ? 0 : -1;
        off_t end = lseek(from, at, SEEK_HOLE), target = base + at;
        if (end < 0 || at >= (end = end < size ? end : size))
            return end < 0 ? -1 : 0;
        ssize_t count = copy_file_range(from, &at, to, &target, end - at, 0);
        if (count < 0 && lseek(to, target, SEEK_SET) >= 0)
            count = sendfile(to, from, &at, end - at);
        if (count <= 0)
            return count;
    }
    return 0;
}

// Names of one file get one offset, and so does no other file, even an empty one.
static int copy_content(const struct copy *copy, int folder, const char *name,
                        const struct stat *status, int64_t *offset) {
    struct linked file = {status->st_dev, status->st_ino, contents_end};
    struct linked **known = tfind(&file, &linked_files, compare_linked);
    if (known)
        return *offset = (*known)->offset, 0;
    scoped_fd fd = openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (fd < 0 || count_bytes(copy, status->st_size) < 0 ||
        copy_range(fd, slot_fd(copy->step->a + 1), contents_end, status->st_size) < 0)
        return -1;
    if (status->st_nlink > 1 &&
        !tsearch(memcpy(allocate(sizeof file), &file, sizeof file), &linked_files, compare_linked))
        return errno = ENOMEM, -1;
    *offset = contents_end;
    contents_end += (status->st_size / BLOCK_BYTES + 1) * BLOCK_BYTES;
    return 0;
}

// Of an entry in the current folder. An empty name ends the list.
static int put_xattrs(struct copy *copy, const char *name) {
    static char names[XATTR_LIST_MAX], value[XATTR_SIZE_MAX];
    ssize_t length = llistxattr(name, names, sizeof names);
    if (length < 0 && errno != ENOTSUP)
        return -1;
    for (const char *key = names; key - names < length; key += strlen(key) + 1) {
        ssize_t size = lgetxattr(name, key, value, sizeof value);
        if (size < 0 && (errno == ENODATA || errno == EACCES))
            continue;
        if (size < 0 || count_held(copy, size + strlen(key)) < 0)
            return -1;
        put_text(&copy->index, key, strlen(key));
        put_text(&copy->index, value, size);
    }
    put_text(&copy->index, "", 0);
    return 0;
}

static int flush_index(struct copy *copy) {
    bool written = write_all(slot_fd(copy->step->a), buffer_data(&copy->index), copy->index.length);
    buffer_consume(&copy->index, copy->index.length);
    return written ? 0 : -1;
}

static int put_entry(struct copy *copy, const struct place *place, int folder, const char *name,
                     const struct stat *status) {
    int64_t offset = NO_CONTENT;
    char target[PATH_MAX];
    ssize_t length = S_ISLNK(status->st_mode) ? readlinkat(folder, name, target, sizeof target) : 0;
    if (++counted_entries > copy->step->c)
        return errno = EMLINK, -1;
    bool has_content = S_ISREG(status->st_mode) && place->rule == NO_RULE;
    if (length < 0 || (has_content && copy_content(copy, folder, name, status, &offset) < 0))
        return -1;
    const char *own_name = place->depth ? copy->names[place->depth - 1] : "";
    if (count_held(copy, strlen(own_name) + length + place->depth * sizeof(void *)) < 0)
        return -1;
    put_text(&copy->index, own_name, strlen(own_name));
    put_text(&copy->index, target, length);
    int64_t numbers[] = {place->depth,           place->rule,     place->renamed,
                         status->st_mode,        status->st_uid,  status->st_gid,
                         status->st_mtim.tv_sec, status->st_mtim.tv_nsec,
                         status->st_size,        status->st_rdev, offset};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        put_number(&copy->index, numbers[i]);
    if (fchdir(folder) < 0 || put_xattrs(copy, name) < 0)
        return -1;
    return copy->index.length < 1 << 20 ? 0 : flush_index(copy);
}

static int open_below(int folder, const char *name, int flags) {
    return open_resolving(folder, name, flags | O_NOFOLLOW, 0, NO_SYMLINKS | NO_CROSSING);
}

static int copy_folder(struct copy *copy, const struct place *place);

static int copy_entry(struct copy *copy, const struct place *parent, const char *name) {
    if (parent->depth >= MAX_DEPTH)
        return errno = ENAMETOOLONG, -1;
    struct stat status;
    bool in_upper = fstatat(parent->upper, name, &status, AT_SYMLINK_NOFOLLOW) == 0;
    if (!in_upper) {
        if (!parent->renamed)
            return errno == ENOENT ? 0 : -1;
        scoped_fd lower = open_below(parent->merged, name, O_PATH);
        // What the sandbox can't read is no part of its stack.
        if (lower < 0 || fstat(lower, &status) < 0)
            return errno == EACCES ? 0 : -1;
    }
    struct place place = {-1, -1, parent->depth + 1, parent->rule, false};
    copy->names[parent->depth] = name;
    if (place.rule == NO_RULE)
        place.rule = find_rule(copy, place.depth);
    int folder = in_upper ? parent->upper : parent->merged;
    if (!S_ISDIR(status.st_mode))
        return put_entry(copy, &place, folder, name, &status) < 0 && (in_upper || errno != EACCES)
                   ? -1
                   : 0;

    scoped_fd upper = in_upper ? open_below(folder, name, O_RDONLY | O_DIRECTORY) : -1;
    scoped_fd merged = open_below(parent->merged, name, O_PATH | O_DIRECTORY);
    if (in_upper && upper < 0)
        return -1;
    place.upper = upper, place.merged = merged;
    place.renamed = parent->renamed || fgetxattr(upper, "trusted.overlay.redirect", NULL, 0) > 0;
    return put_entry(copy, &place, folder, name, &status) < 0 ? -1 : copy_folder(copy, &place);
}

static int copy_folder(struct copy *copy, const struct place *place) {
    bool whole = place->renamed && place->merged >= 0;
    int fd = openat(whole ? place->merged : place->upper, ".", O_RDONLY | O_CLOEXEC);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing)
        return whole && errno == EACCES ? 0 : -1;
    int result = 0;
    for (struct dirent *entry; result == 0;) {
        if (errno = 0, !(entry = readdir(listing))) {
            result = errno ? -1 : 0;
            break;
        }
        if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, ".."))
            result = copy_entry(copy, place, entry->d_name);
    }
    int error = errno;
    closedir(listing);
    return errno = error, result;
}

// The sandbox's overlay at `top`, without the mounts that protect or hide parts of it.
static int open_merged(const char *namespace, const char *top) {
    enum { TREE_CLONE = 1 };
    scoped_fd own = open("/proc/self/ns/mnt", O_RDONLY | O_CLOEXEC);
    scoped_fd theirs = open(namespace, O_RDONLY | O_CLOEXEC);
    if (own < 0 || theirs < 0 || setns(theirs, CLONE_NEWNS) < 0)
        return -1;
    int how = TREE_CLONE | O_CLOEXEC | AT_SYMLINK_NOFOLLOW;
    scoped_fd merged = syscall(NR_OPEN_TREE, AT_FDCWD, *top ? top : ".", how);
    return setns(own, CLONE_NEWNS) < 0 ? -1 : take_fd(&merged);
}

// `text` lists the folder of the root that the layer is for, and then the rules.
int step_copy_out(const struct step *step) {
    const char *top = step->text.data;
    struct copy copy = {step, top + strlen(top) + 1, top + step->text.length, {0}, {top}};
    scoped_fd upper = open(step->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    scoped_fd merged = *step->other ? open_merged(step->other, top) : -1;
    struct place place = {upper, merged, *top != '\0', *top ? find_rule(&copy, 1) : NO_RULE, false};
    struct stat status;
    bool failed = upper < 0 || (*step->other && merged < 0) || fstat(upper, &status) < 0 ||
                  put_entry(&copy, &place, upper, ".", &status) < 0 ||
                  copy_folder(&copy, &place) < 0 || flush_index(&copy) < 0 ||
                  ftruncate(slot_fd(step->a + 1), contents_end) < 0;
    buffer_clear(&copy.index);
    return failed ? -1 : 0;
}
