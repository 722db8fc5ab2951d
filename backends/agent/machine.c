// The steps that run a virtual machine: two for its monitor, and the rest for its guest.
#include <linux/netlink.h>
#include <linux/random.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>

#include "agent.h"
#include "kernel.h"
#include "paths.h"
#include "plan.h"

enum { PAGE_BYTES = 4096 };

// By its pid, so that the link also leads there for what it starts.
int step_offer(const struct step *step) {
    char target[48];
    snprintf(target, sizeof target, "/proc/%d/fd/%d", getpid(), slot_fd(step->a));
    unlink(step->path);
    return fcntl(slot_fd(step->a), F_SETFD, 0) < 0 ? -1 : symlink(target, step->path);
}

static bool is_empty(const char *page) {
    static const char zeros[PAGE_BYTES];
    return !memcmp(page, zeros, PAGE_BYTES);
}

// A huge page counts as data throughout, so its empty parts are left out here.
static bool save_pages(int file, const char *pages, off_t at, off_t end) {
    for (off_t stop; at < end; at = stop + PAGE_BYTES) {
        for (stop = at; stop < end && !is_empty(pages + stop);)
            stop += PAGE_BYTES;
        if (stop > at && (lseek(file, at, SEEK_SET) < 0 || !write_all(file, pages + at, stop - at)))
            return false;
    }
    return true;
}

static bool load_pages(int file, char *pages, off_t at, off_t end) {
    return lseek(file, at, SEEK_SET) >= 0 && read_exactly(file, pages + at, end - at);
}

// Between a guest's memory in `path` and the file `other`, which with `a` is the target. Holes stay.
int step_copy_memory(const struct step *step) {
    bool saves = step->a;
    struct stat status;
    // The monitor owns that name, and a link could lead through this process's descriptors.
    scoped_fd memory = open_regular(step->path, O_RDWR | O_CREAT, 0600, NO_SYMLINKS);
    scoped_fd file = memory < 0 ? -1 : open(step->other, (saves ? O_WRONLY : O_RDONLY) | O_CLOEXEC);
    int source = saves ? memory : file;
    if (file < 0 || fstat(source, &status) < 0 || ftruncate(saves ? file : memory, status.st_size) < 0)
        return -1;
    // Only a mapping can ask for huge pages. It goes when the program is executed.
    char *pages = mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (pages == MAP_FAILED)
        return -1;
    madvise(pages, status.st_size, MADV_HUGEPAGE);
    for (off_t at, end = 0; (at = lseek(source, end, SEEK_DATA)) >= 0;)
        if ((end = lseek(source, at, SEEK_HOLE)) < 0 ||
            !(saves ? save_pages(file, pages, at, end) : load_pages(file, pages, at, end)))
            return -1;
    return errno == ENXIO ? 0 : -1;
}

int step_load_module(const struct step *step) {
    scoped_fd file = open(step->path, O_RDONLY | O_CLOEXEC);
    return file < 0 ? -1 : syscall(SYS_finit_module, file, "", 0);
}

// The first root of a kernel can't be pivoted away, only covered.
int step_switch_root(const struct step *step) {
    if (chdir(step->path) < 0 || mount(".", "/", NULL, MS_MOVE, NULL) < 0 || chroot(".") < 0)
        return -1;
    return chdir("/");
}

// `text` lists the kind of filesystem and its options.
int step_mount_device(const struct step *step) {
    const char *kind = step->text.data;
    return mount(step->other, step->path, kind, step->a, kind + strlen(kind) + 1);
}

int step_sync(const struct step *step) {
    (void)step;
    sync();
    return 0;
}

int step_enter_folder(const struct step *step) {
    return fchdir(slot_fd(step->a));
}

int step_netlink(const struct step *step) {
    struct {
        struct nlmsghdr header;
        struct nlmsgerr refusal;
    } answer;
    scoped_fd fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
    if (fd < 0 || send(fd, step->text.data, step->text.length, 0) < 0)
        return -1;
    return recv(fd, &answer, sizeof answer, MSG_DONTWAIT) < 0 ? 0 : (errno = -answer.refusal.error, -1);
}

int step_set_clock(const struct step *step) {
    return clock_settime(CLOCK_REALTIME, &(struct timespec){step->a, step->b});
}

int step_reseed(const struct step *step) {
    struct rand_pool_info *seed = allocate(sizeof *seed + step->text.length);
    seed->buf_size = step->text.length;
    seed->entropy_count = 8 * seed->buf_size;
    memcpy(seed->buf, step->text.data, step->text.length);
    int result = ioctl(slot_fd(step->a), RNDADDENTROPY, seed);
    free(seed);
    return result < 0 ? -1 : ioctl(slot_fd(step->a), RNDRESEEDCRNG);
}

int step_say_file(const struct step *step) {
    int base = step->a < 0 ? AT_FDCWD : slot_fd(step->a);
    scoped_fd opened = *step->path ? openat(base, step->path, O_RDONLY | O_CLOEXEC) : -1;
    if (*step->path && opened < 0)
        return -1;
    // A buffer this large would be mapped anew for each small file.
    static char chunk[64 << 10];
    ssize_t count = 1;
    for (int64_t done = 0; done < MAX_CHUNK_BYTES && count > 0; done += count)
        if ((count = pread(*step->path ? opened : base, chunk, sizeof chunk, step->b + done)) < 0 ||
            !write_all(STDOUT_FILENO, chunk, count))
            return -1;
    return 0;
}

static int run_telling(struct text plan) {
    struct text failed = {"", 0};
    int error = run_plan(plan, &failed);
    if (error)
        write_all(STDERR_FILENO, failed.data, failed.length);
    return error;
}

static int run_in_fork(struct text plan) {
    int status;
    pid_t child = fork();
    if (child == 0)
        _exit(run_telling(plan));
    if (child < 0 || waitpid(child, &status, 0) < 0)
        return errno;
    return WIFEXITED(status) ? WEXITSTATUS(status) : ECANCELED;
}

static void put_said(struct buffer *reply, int stream) {
    static char chunk[64 << 10];
    struct buffer said = {0};
    for (ssize_t count; said.length < 2 * MAX_CHUNK_BYTES &&
                        (count = pread(stream, chunk, sizeof chunk, said.length)) > 0;)
        buffer_append(&said, chunk, count);
    put_text(reply, buffer_data(&said), said.length);
    buffer_clear(&said);
}

// A guest has no launcher, so its agent runs the node's plans: here, or in a fork. Nothing else is
// answered meanwhile. The answer is the errno, what the plan said, and the step that failed.
int handle_plan(struct reader *request, struct buffer *reply) {
    struct text plan = read_text(request);
    bool in_fork = read_number(request);
    if (request->bad || !is_guest)
        return request->bad ? EPROTO : ENOSYS;
    static bool has_streams;
    for (int stream = STDOUT_FILENO; stream <= STDERR_FILENO; stream++) {
        if (has_streams && lseek(stream, 0, SEEK_END) == 0)
            continue;
        scoped_fd file = memfd_create("said", MFD_CLOEXEC);
        if (file < 0 || dup2(file, stream) < 0)
            return errno;
    }
    has_streams = true;
    put_number(reply, in_fork ? run_in_fork(plan) : run_telling(plan));
    put_said(reply, STDOUT_FILENO);
    put_said(reply, STDERR_FILENO);
    return 0;
}
