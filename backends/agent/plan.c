#include "plan.h"

#include <net/if.h>
#include <sched.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "kernel.h"
#include "paths.h"

// One more than each descriptor, so that zero is an empty slot.
static int slots[SLOT_COUNT];

int slot_fd(int64_t slot) {
    return slot >= 0 && slot < SLOT_COUNT ? slots[slot] - 1 : -1;
}

int fill_slot(int64_t slot, int fd) {
    if (slot < 0 || slot >= SLOT_COUNT)
        return errno = ERANGE, -1;
    int old = slot_fd(slot);
    close_keeping_errno(&old);
    slots[slot] = fd + 1;
    return fd;
}

static int step_close(const struct step *step) {
    fill_slot(step->a, -1);
    return 0;
}

static int step_open(const struct step *step) {
    return fill_slot(step->a, open(step->path, step->b | O_CLOEXEC));
}

static int step_open_output(const struct step *step) {
    if (make_parents(step->path, NO_SYMLINKS, -1, -1) < 0)
        return -1;
    int flags = O_WRONLY | O_CREAT | O_APPEND | (step->b ? O_TRUNC : 0);
    return fill_slot(step->a, open_regular(step->path, flags, 0666, NO_SYMLINKS));
}

static int step_write(const struct step *step) {
    int base = step->a < 0 ? AT_FDCWD : slot_fd(step->a);
    scoped_fd opened = *step->path ? openat(base, step->path, O_WRONLY | O_CLOEXEC) : -1;
    if (*step->path && opened < 0)
        return -1;
    return write_all(*step->path ? opened : base, step->text.data, step->text.length) ? 0 : -1;
}

static int set_owner(const struct step *step) {
    return step->b < 0 ? 0 : lchown(step->path, step->b, step->c);
}

static int step_make_file(const struct step *step) {
    scoped_fd fd = open(step->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, (mode_t)step->a);
    return fd < 0 || !write_all(fd, step->text.data, step->text.length) ? -1 : set_owner(step);
}

static int step_make_folder(const struct step *step) {
    return mkdir(step->path, step->a) < 0 ? -1 : set_owner(step);
}

static int step_make_folders(const struct step *step) {
    return make_folders(step->path, NO_MAGIC_LINKS, step->b, step->c);
}

static int step_make_symlink(const struct step *step) {
    return symlink(step->other, step->path) < 0 ? -1 : set_owner(step);
}

static int step_make_device(const struct step *step) {
    return mknod(step->path, S_IFCHR | 0666, step->a);
}

static int step_set_xattr(const struct step *step) {
    int result = lsetxattr(step->path, step->other, step->text.data, step->text.length, 0);
    return result < 0 && step->a && errno == ENOTSUP ? 0 : result;
}

static int step_chmod(const struct step *step) {
    return chmod(step->path, step->a);
}

static int step_chdir(const struct step *step) {
    scoped_fd fd = open_resolving(AT_FDCWD, step->path, O_PATH | O_DIRECTORY, 0, NO_MAGIC_LINKS);
    return fd < 0 ? -1 : fchdir(fd);
}

static int step_enter_new_folder(const struct step *step) {
    return mkdir(step->path, 0755) < 0 ? -1 : chdir(step->path);
}

static int step_remove_tree(const struct step *step) {
    return remove_tree(step->path);
}

// A cgroup is busy until its last process has finished dying.
static int step_remove_cgroup(const struct step *step) {
    for (int64_t waited_ms = 0; rmdir(step->path) < 0 && errno != ENOENT; waited_ms++)
        if (errno != EBUSY || waited_ms >= step->a || usleep(1000) < 0)
            return -1;
    return 0;
}

static int step_unshare(const struct step *step) {
    return unshare(step->a);
}

static int step_hostname(const struct step *step) {
    return sethostname(step->text.data, step->text.length);
}

static int step_loopback(const struct step *step) {
    (void)step;
    scoped_fd fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING};
    return fd < 0 ? -1 : ioctl(fd, SIOCSIFFLAGS, &request);
}

static int step_rlimit(const struct step *step) {
    struct rlimit limit;
    if (getrlimit(step->a, &limit) < 0)
        return -1;
    if ((rlim_t)step->b < limit.rlim_max)
        limit.rlim_max = step->b;
    limit.rlim_cur = limit.rlim_max;
    return setrlimit(step->a, &limit);
}

static int step_affinity(const struct step *step) {
    return syscall(SYS_sched_setaffinity, 0, step->text.length, step->text.data);
}

static int step_policy(const struct step *step) {
    return syscall(SYS_sched_setscheduler, 0, step->a, &(struct sched_param){0});
}

static int step_new_cookie(const struct step *step) {
    enum { SCHED_CORE = 62, CREATE = 1, WHOLE_PROCESS = 1 };
    (void)step;
    return prctl(SCHED_CORE, CREATE, 0L, WHOLE_PROCESS, 0L);
}

static int step_umask(const struct step *step) {
    umask(step->a);
    return 0;
}

static int step_make_node(const struct step *step) {
    return mknod(step->path, step->a, step->b);
}

static int step_link(const struct step *step) {
    return linkat(AT_FDCWD, step->other, AT_FDCWD, step->path, 0);
}

static int step_set_time(const struct step *step) {
    struct timespec times[] = {{step->a, step->b}, {step->a, step->b}};
    return utimensat(AT_FDCWD, step->path, times, AT_SYMLINK_NOFOLLOW);
}

static int step_await_text(const struct step *step) {
    scoped_fd fd = open(step->path, O_RDONLY | O_CLOEXEC);
    for (int64_t waited_us = 0, pause_us = 50; waited_us < step->a * 1000; waited_us += pause_us) {
        char text[256] = {0};
        if (fd < 0 || pread(fd, text, sizeof text - 1, 0) < 0)
            return -1;
        if (strstr(text, step->text.data))
            return 0;
        usleep(pause_us += pause_us < 5000 ? pause_us : 0);
    }
    return errno = ETIME, -1;
}

static int step_say(const struct step *step) {
    // Whoever listened may have died, which must not stop the plan.
    write_all(STDOUT_FILENO, step->text.data, step->text.length);
    return 0;
}

// `run_plan` acts on it.
static int step_finally(const struct step *step) {
    (void)step;
    return 0;
}

// In the order of plan.py's `_Op`. New steps go last: a running agent may be a release behind.
static step_function *const STEPS[] = {
    step_close,          step_open,
    step_open_output,    step_write,
    step_make_file,      step_make_folder,
    step_make_folders,   step_make_symlink,
    step_make_device,    step_set_xattr,
    step_chmod,          step_chdir,
    step_remove_tree,    step_remove_cgroup,
    step_unshare,        step_hostname,
    step_loopback,       step_rlimit,
    step_affinity,       step_umask,
    step_mount,          step_clone_tree,
    step_attach,         step_unmount,
    step_pivot,          step_new_userns,
    step_enter_userns,   step_act_as,
    step_become,         step_capabilities,
    step_seccomp,        step_landlock_new,
    step_landlock_allow, step_landlock_enforce,
    step_make_node,      step_link,
    step_set_time,       set_owner,
    step_mount_image,    step_await_text,
    step_finally,        step_copy_out,
    step_policy,         step_new_cookie,
    step_hasten_ends,    step_enter_mounts,
    step_pin,            step_measure,
    step_check_unused,   step_check_links,
    step_say,            step_offer,
    step_load_module,    step_switch_root,
    step_enter_folder,   step_netlink,
    step_set_clock,      step_reseed,
    step_say_file,       step_mount_device,
    step_sync,           step_copy_memory,
    step_enter_new_folder, step_gauge,
};

int run_plan(struct text plan, struct text *failed) {
    struct reader reader = {plan.data, plan.data + plan.length, false};
    while (reader.at < reader.end) {
        struct step step;
        uint64_t op = read_number(&reader);
        uint64_t harmless_errnos = read_number(&reader);
        step.a = read_number(&reader);
        step.b = read_number(&reader);
        step.c = read_number(&reader);
        step.path = read_text(&reader).data;
        step.other = read_text(&reader).data;
        step.text = read_text(&reader);
        *failed = read_text(&reader);
        if (reader.bad || op >= sizeof STEPS / sizeof *STEPS)
            return EPROTO;
        if (STEPS[op] == step_finally) {
            int error = run_plan((struct text){reader.at, reader.end - reader.at}, failed);
            struct text failed_last;
            int last_error = run_plan(step.text, &failed_last);
            return error || !last_error ? error : (*failed = failed_last, last_error);
        }
        if (STEPS[op](&step) < 0 && (errno > 62 || !(harmless_errnos >> errno & 1)))
            return errno;
    }
    return 0;
}
