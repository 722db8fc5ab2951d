// The steps that look at a live sandbox's files from outside: how much it has written, and whether
// it has a way to some paths that a mount on them would not close.
#include <dirent.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

#include "kernel.h"
#include "plan.h"

// An entry counts as this much at least, since a disk also runs out of inodes.
enum { MAX_DEPTH = 512, LEAST_BYTES = 4096 };

struct file {
    dev_t device;
    ino_t inode;
    int64_t size_bytes;
    // How many names it has. Once merged, how many of them were not seen.
    int64_t links;
};

// Of the step that is running.
static struct buffer files;
static const char *first_path, *paths_end;
static dev_t layer_device;

#define for_each_path(path) \
    for (const char *path = first_path; path < paths_end; path += strlen(path) + 1)

static void add_file(const struct stat *status) {
    int64_t size_bytes = status->st_blocks * 512;
    struct file file = {status->st_dev, status->st_ino,
                        size_bytes < LEAST_BYTES ? LEAST_BYTES : size_bytes,
                        S_ISDIR(status->st_mode) ? 1 : status->st_nlink};
    buffer_append(&files, &file, sizeof file);
}

static int compare(const void *left, const void *right) {
    const struct file *a = left, *b = right;
    return a->device != b->device ? (a->device < b->device ? -1 : 1)
                                  : (a->inode > b->inode) - (a->inode < b->inode);
}

// Leaves one entry for each file, sorted, and returns how many.
static size_t merge_files(struct file **merged) {
    struct file *all = *merged = (struct file *)buffer_data(&files);
    size_t total = files.length / sizeof *all, count = 0;
    qsort(all, total, sizeof *all, compare);
    for (size_t at = 0; at < total; at++) {
        if (!count || compare(&all[count - 1], &all[at]))
            all[count++] = all[at];
        all[count - 1].links--;
    }
    files.length = count * sizeof *all;
    return count;
}

typedef int visitor(int folder, const char *name, void *context);

// Stops at the first visit that returns -1. A folder that has gone has no entries.
static int for_each_entry(int parent, const char *name, visitor *visit, void *context) {
    int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC), result = 0;
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing)
        return errno == ENOENT || errno == ENOTDIR || errno == ELOOP || errno == ESRCH ? 0 : -1;
    for (struct dirent *entry; result == 0 && (entry = readdir(listing));)
        if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, ".."))
            result = visit(fd, entry->d_name, context);
    int error = errno;
    closedir(listing);
    return errno = error, result;
}

static int add_tree(int folder, const char *name, void *depth) {
    struct stat status;
    if (fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT || errno == EACCES ? 0 : -1;
    add_file(&status);
    if (!S_ISDIR(status.st_mode))
        return 0;
    if ((intptr_t)depth > MAX_DEPTH)
        return errno = ENAMETOOLONG, -1;
    // What this process may not enter, the sandbox may not either.
    int result = for_each_entry(folder, name, add_tree, (void *)((intptr_t)depth + 1));
    return result < 0 && errno == EACCES ? 0 : result;
}

static int add_paths(const struct step *step, int base) {
    first_path = step->text.data, paths_end = first_path + step->text.length;
    buffer_clear(&files);
    for_each_path(path)
        if (add_tree(base, path, NULL) < 0)
            return -1;
    return 0;
}

// What to do with each thread, and with each of its descriptors and folders.
struct scan {
    visitor *thread, *link;
    int task;
    const char *process;
    // A process that may not be looked into is passed over.
    bool is_lenient;
};

static int scan_thread(int tasks, const char *name, void *context) {
    struct scan *scan = context;
    scoped_fd task = scan->task = openat(tasks, name, O_PATH | O_CLOEXEC);
    if (task < 0)
        return 0;
    if (scan->link(task, "cwd", scan) || scan->link(task, "root", scan) ||
        scan->link(task, "exe", scan) || for_each_entry(task, "fd", scan->link, scan))
        return scan->is_lenient && errno == EACCES ? 0 : -1;
    return scan->thread ? scan->thread(task, name, scan) : 0;
}

static int scan_process(int proc, const char *name, void *context) {
    char tasks[NAME_MAX + 8];
    snprintf(tasks, sizeof tasks, "%s/task", name);
    ((struct scan *)context)->process = name;
    // Pid 1 is the agent.
    return atoi(name) > 1 ? for_each_entry(proc, tasks, scan_thread, context) : 0;
}

static int add_if_deleted(int folder, const char *name, void *unused) {
    (void)unused;
    struct stat status;
    struct statfs filesystem;
    if (fstatat(folder, name, &status, 0) < 0 || status.st_nlink || !S_ISREG(status.st_mode))
        return 0;
    scoped_fd file = openat(folder, name, O_PATH | O_CLOEXEC);
    if (status.st_dev == layer_device ||
        (fstatfs(file, &filesystem) == 0 && filesystem.f_type == OVERLAYFS_SUPER_MAGIC))
        add_file(&status);
    return 0;
}

// Only the host's root may follow these links.
static int add_mapped(int task, const char *name, void *context) {
    if (!strcmp(name, ((struct scan *)context)->process))
        for_each_entry(task, "../../map_files", add_if_deleted, NULL);
    return 0;
}

int step_measure(const struct step *step) {
    struct stat folder;
    if (fstat(slot_fd(step->a), &folder) < 0 || add_paths(step, slot_fd(step->a)) < 0)
        return -1;
    layer_device = folder.st_dev;
    struct scan scan = {.thread = add_mapped, .link = add_if_deleted, .is_lenient = true};
    if (for_each_entry(AT_FDCWD, "/proc", scan_process, &scan) < 0)
        return -1;
    struct file *all;
    int64_t total_bytes = 0;
    for (size_t at = merge_files(&all); at > 0; at--)
        total_bytes += all[at - 1].size_bytes;
    return dprintf(STDOUT_FILENO, "%lld", (long long)total_bytes);
}

static int report_holder(const struct scan *scan, const char *what) {
    char name[32] = "";
    scoped_fd comm = openat(scan->task, "comm", O_RDONLY | O_CLOEXEC);
    if (read(comm, name, sizeof name - 1) > 0)
        name[strcspn(name, "\n")] = '\0';
    dprintf(STDOUT_FILENO, "process %s (%s) is using %s", scan->process, name, what);
    return errno = EBUSY, -1;
}

static bool is_listed(const struct stat *status) {
    struct file wanted = {.device = status->st_dev, .inode = status->st_ino};
    return bsearch(&wanted, buffer_data(&files), files.length / sizeof wanted, sizeof wanted, compare);
}

// The descriptors that are on their way through a Unix socket can't be seen, but they are counted.
static bool carries_descriptors(int task, const char *number) {
    char path[NAME_MAX + 8], text[512] = "";
    snprintf(path, sizeof path, "fdinfo/%s", number);
    scoped_fd info = openat(task, path, O_RDONLY | O_CLOEXEC);
    const char *count = read(info, text, sizeof text - 1) > 0 ? strstr(text, "scm_fds:") : NULL;
    return count && atoi(count + strlen("scm_fds:"));
}

static int check_link(int folder, const char *name, void *context) {
    struct scan *scan = context;
    struct stat status;
    char target[PATH_MAX] = "";
    if (fstatat(folder, name, &status, 0) < 0)
        return errno == ENOENT || errno == ESRCH ? 0 : -1;
    if (S_ISSOCK(status.st_mode) && carries_descriptors(scan->task, name))
        return report_holder(scan, "a socket that holds files in transit");
    if (!is_listed(&status) || S_ISCHR(status.st_mode))
        return 0;
    return report_holder(scan, readlinkat(folder, name, target, PATH_MAX - 1) < 0 ? "it" : target);
}

static bool is_in_memory(dev_t device) {
    struct stat shared, anonymous;
    scoped_fd own = memfd_create("", MFD_CLOEXEC);
    return (stat("/dev/shm", &shared) == 0 && shared.st_dev == device) ||
           (fstat(own, &anonymous) == 0 && anonymous.st_dev == device);
}

static bool is_below_paths(const char *name) {
    for_each_path(path)
        if (!strncmp(name, path, strlen(path)) && strchr("/", name[strlen(path)]))
            return true;
    return false;
}

// Only names tell here. A file that was deleted may be one of the paths, by a link that is gone.
static int check_mappings(int task, const char *name, void *context) {
    (void)name;
    int fd = openat(task, "maps", O_RDONLY | O_CLOEXEC), result = 0;
    FILE *maps = fd < 0 ? NULL : fdopen(fd, "r");
    if (!maps)
        return errno == ENOENT || errno == ESRCH ? 0 : -1;
    char *line = NULL, access[5];
    for (size_t size = 0; result == 0 && getline(&line, &size, maps) > 0;) {
        unsigned major, minor;
        line[strlen(line) - 1] = '\0';
        const char *file = strchr(line, '/');
        if (!file || sscanf(line, "%*s %4s %*s %x:%x", access, &major, &minor) < 3 || access[3] != 's')
            continue;
        if (is_below_paths(file) || (strstr(file, " (deleted)") && !is_in_memory(makedev(major, minor))))
            result = report_holder(context, file);
    }
    free(line);
    fclose(maps);
    return result < 0 ? (errno = EBUSY, -1) : 0;
}

int step_check_unused(const struct step *step) {
    struct file *all;
    if (add_paths(step, AT_FDCWD) < 0)
        return -1;
    merge_files(&all);
    struct scan scan = {.thread = check_mappings, .link = check_link};
    return for_each_entry(AT_FDCWD, "/proc", scan_process, &scan);
}

static int find_linked(int folder, const char *name, void *unused) {
    struct stat status;
    if (fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) < 0)
        return 0;
    if (S_ISDIR(status.st_mode))
        return for_each_entry(folder, name, find_linked, unused) < 0 && errno == EMLINK ? -1 : 0;
    struct file wanted = {.device = status.st_dev, .inode = status.st_ino};
    const struct file *found =
        bsearch(&wanted, buffer_data(&files), files.length / sizeof wanted, sizeof wanted, compare);
    if (!found || found->links <= 0)
        return 0;
    dprintf(STDOUT_FILENO, "%s", name);
    return errno = EMLINK, -1;
}

// The first `a` paths are checked. The others may hold more names of their files.
int step_check_links(const struct step *step) {
    struct file *all;
    if (add_paths(step, AT_FDCWD) < 0)
        return -1;
    merge_files(&all);
    int64_t left = step->a;
    for_each_path(path)
        if (left-- > 0 && find_linked(AT_FDCWD, path, NULL) < 0)
            return -1;
    return 0;
}
