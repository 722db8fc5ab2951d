// The steps that change who a process is and what it may do.
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "kernel.h"
#include "plan.h"

static int hold_namespace(void *unused) {
    (void)unused;
    for (;;)
        syscall(SYS_ppoll, NULL, 0, NULL, NULL, 0);
    return 0;
}

static bool write_at(int folder, const char *name, const char *text) {
    scoped_fd fd = openat(folder, name, O_WRONLY | O_CLOEXEC);
    return fd >= 0 && write_all(fd, text, strlen(text));
}

// Only a process outside a user namespace may map its ids, so a helper stands inside meanwhile.
int step_new_userns(const struct step *step) {
    _Alignas(16) char stack[8192];
    int flags = CLONE_NEWUSER | CLONE_VM | CLONE_FILES | SIGCHLD;
    pid_t helper = clone(hold_namespace, stack + sizeof stack, flags, NULL);
    if (helper < 0)
        return -1;
    char path[256];
    snprintf(path, sizeof path, "%s/%d", step->path, helper);
    scoped_fd folder = open(path, O_PATH | O_CLOEXEC);
    bool mapped = folder >= 0 && write_at(folder, "uid_map", step->other) &&
                  write_at(folder, "gid_map", step->text.data);
    int userns = mapped ? openat(folder, "ns/user", O_RDONLY | O_CLOEXEC) : -1;
    int error = errno;
    kill(helper, SIGKILL);
    waitpid(helper, NULL, 0);
    errno = error;
    return fill_slot(step->a, userns);
}

int step_enter_userns(const struct step *step) {
    int result = setns(slot_fd(step->a), CLONE_NEWUSER);
    fill_slot(step->a, -1);
    return result;
}

static int set_groups(const struct step *step) {
    return step->c ? syscall(SYS_setgroups, step->text.length / sizeof(gid_t), step->text.data) : 0;
}

// For any uid but 0 the kernel also drops the capabilities that override file permissions.
int step_act_as(const struct step *step) {
    if (set_groups(step) < 0)
        return -1;
    setfsgid(step->b);
    setfsuid(step->a);
    // These calls report no error; an invalid id reads the current one back.
    if ((uid_t)setfsuid(-1) != step->a || (gid_t)setfsgid(-1) != step->b)
        return errno = EPERM, -1;
    return 0;
}

int step_become(const struct step *step) {
    if (set_groups(step) < 0 || setresgid(step->b, step->b, step->b) < 0 ||
        setresuid(step->a, step->a, step->a) < 0)
        return -1;
    // A change of ids resets this to the host's default.
    return prctl(PR_SET_DUMPABLE, 0);
}

// Keeps `a` for this process, and lets what it executes have at most `b`.
int step_capabilities(const struct step *step) {
    for (int capability = 0; capability < 63; capability++)
        // Reading is far cheaper than dropping, and a command's agent has dropped most already.
        if (!(step->b >> capability & 1) && prctl(PR_CAPBSET_READ, capability) &&
            prctl(PR_CAPBSET_DROP, capability) < 0) {
            if (errno == EINVAL)
                break;
            return -1;
        }
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    uint32_t low = step->a, high = step->a >> 32;
    struct __user_cap_data_struct sets[] = {{low, low, 0}, {high, high, 0}};
    return syscall(SYS_capset, &header, sets);
}

// Loaded with CAP_SYS_ADMIN, not with no_new_privs, which would break sudo.
int step_seccomp(const struct step *step) {
    struct sock_fprog program = {step->text.length / sizeof(struct sock_filter),
                                 (struct sock_filter *)(uintptr_t)step->text.data};
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program);
}

int step_landlock_new(const struct step *step) {
    uint64_t handled[] = {step->b, 0, step->c};
    return fill_slot(step->a, syscall(NR_LANDLOCK_CREATE_RULESET, handled, sizeof handled, 0));
}

int step_landlock_allow(const struct step *step) {
    enum { RULE_PATH_BENEATH = 1 };
    scoped_fd path = open(step->path, O_PATH | O_CLOEXEC);
    struct __attribute__((packed)) {
        uint64_t access;
        int32_t fd;
    } rule = {step->b, path};
    return path < 0 ? -1
                    : syscall(NR_LANDLOCK_ADD_RULE, slot_fd(step->a), RULE_PATH_BENEATH, &rule, 0);
}

int step_landlock_enforce(const struct step *step) {
    int result = syscall(NR_LANDLOCK_RESTRICT_SELF, slot_fd(step->a), 0);
    fill_slot(step->a, -1);
    return result;
}
