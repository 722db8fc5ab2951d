// The steps that build a sandbox's tree of mounts.
#include <limits.h>
#include <linux/loop.h>
#include <linux/nsfs.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "kernel.h"
#include "paths.h"
#include "plan.h"

enum {
    TREE_CLONE = 1,
    TREE_RECURSIVE = 0x8000,
    ATTRIBUTE_IDMAP = 0x100000,
    MOVE_FROM_AND_TO_DESCRIPTORS = 0x04 | 0x40,
};

// The flags in the upper half of a clone step's `b`; the lower half is mount attributes.
enum { RECURSIVE = 1, IDMAP_IF_ABLE = 2 };

int step_mount(const struct step *step) {
    // `other` is the filesystem type, or the source of a bind.
    return mount(step->other, step->path, step->other, step->a, step->text.data);
}

// The device frees itself when its last user goes, be that this descriptor or a mount.
static int open_loop_device(const char *file, char device[32]) {
    enum { ATTEMPTS = 64 };
    scoped_fd backing = open(file, O_RDONLY | O_DIRECT | O_CLOEXEC);
    scoped_fd control = backing < 0 ? -1 : open("/dev/loop-control", O_RDWR | O_CLOEXEC);
    // Direct reads run side by side, so one that waits for the store holds up no other.
    struct loop_config config = {
        .fd = backing,
        .info.lo_flags = LO_FLAGS_READ_ONLY | LO_FLAGS_AUTOCLEAR | LO_FLAGS_DIRECT_IO};
    for (int attempt = 0; control >= 0 && attempt < ATTEMPTS; attempt++) {
        int number = ioctl(control, LOOP_CTL_GET_FREE);
        snprintf(device, 32, "/dev/loop%d", number);
        scoped_fd loop = number < 0 ? -1 : open(device, O_RDONLY | O_CLOEXEC);
        if (loop >= 0 && ioctl(loop, LOOP_CONFIGURE, &config) == 0)
            return take_fd(&loop);
        // Busy if someone else took it first.
        if (errno != EBUSY)
            break;
    }
    return -1;
}

int step_mount_image(const struct step *step) {
    char device[32];
    scoped_fd loop = step->a ? open_loop_device(step->other, device) : -1;
    if (step->a && loop < 0)
        return -1;
    return mount(step->a ? device : step->other, step->path, "erofs", MS_RDONLY | MS_NODEV, "");
}

static int set_attributes(int tree, int recursive, uint64_t attributes, int userns) {
    uint64_t request[] = {attributes | (userns < 0 ? 0 : ATTRIBUTE_IDMAP), 0, MS_PRIVATE,
                          userns < 0 ? 0 : userns};
    return syscall(NR_MOUNT_SETATTR, tree, "", AT_EMPTY_PATH | recursive, request, sizeof request);
}

int step_clone_tree(const struct step *step) {
    uint32_t attributes = step->b, flags = step->b >> 32;
    int recursive = flags & RECURSIVE ? TREE_RECURSIVE : 0;
    scoped_fd source = open_resolving(AT_FDCWD, step->path, O_PATH, 0, NO_SYMLINKS);
    if (source < 0)
        return -1;
    int how = TREE_CLONE | O_CLOEXEC | AT_EMPTY_PATH | recursive;
    int tree = fill_slot(step->a, syscall(NR_OPEN_TREE, source, "", how));
    if (tree < 0)
        return -1;
    int result = set_attributes(tree, recursive, attributes, slot_fd(step->c));
    if (result < 0 && flags & IDMAP_IF_ABLE)
        result = set_attributes(tree, recursive, attributes, -1);
    return result;
}

static int make_target(int tree, const char *path) {
    struct stat status;
    if (fstat(tree, &status) < 0)
        return -1;
    if (S_ISDIR(status.st_mode))
        return make_folders(path, NO_MAGIC_LINKS, -1, -1);
    if (make_parents(path, NO_MAGIC_LINKS, -1, -1) < 0)
        return -1;
    scoped_fd file = open_regular(path, O_WRONLY | O_CREAT, 0644, NO_MAGIC_LINKS);
    return file < 0 ? -1 : 0;
}

int step_attach(const struct step *step) {
    int tree = slot_fd(step->a);
    scoped_fd target = open_resolving(AT_FDCWD, step->path, O_PATH, 0, NO_MAGIC_LINKS);
    if (target < 0 && errno == ENOENT && step->b && make_target(tree, step->path) == 0)
        target = open_resolving(AT_FDCWD, step->path, O_PATH, 0, NO_MAGIC_LINKS);
    int result = target < 0 ? -1
                            : syscall(NR_MOVE_MOUNT, tree, "", target, "",
                                      MOVE_FROM_AND_TO_DESCRIPTORS);
    fill_slot(step->a, -1);
    return result;
}

int step_unmount(const struct step *step) {
    return umount2(step->path, MNT_DETACH | UMOUNT_NOFOLLOW);
}

// Stacks the old root on the new one and drops it, which needs no folder to park it in.
int step_pivot(const struct step *step) {
    if (chdir(step->path) < 0 || syscall(SYS_pivot_root, ".", ".") < 0)
        return -1;
    return umount2(".", MNT_DETACH) < 0 ? -1 : chdir("/");
}

// Without root, only the namespace's owner may enter it.
int step_enter_mounts(const struct step *step) {
    scoped_fd owner = geteuid() ? ioctl(slot_fd(step->a), NS_GET_USERNS) : -1;
    if (geteuid() && (owner < 0 || setns(owner, CLONE_NEWUSER) < 0))
        return -1;
    return setns(slot_fd(step->a), CLONE_NEWNS);
}

// Nothing can be renamed or removed while it is a mount point anywhere in the namespace. So it is
// shown once more at `other`, and covered there, which leaves the way to it as it was.
int step_pin(const struct step *step) {
    char target[PATH_MAX] = "";
    scoped_fd entry = open_resolving(AT_FDCWD, step->path, O_PATH | O_NOFOLLOW, 0, NO_SYMLINKS);
    struct stat status;
    if (entry < 0 || fstat(entry, &status) < 0)
        return -1;
    if (step->a)
        return S_ISLNK(status.st_mode) || S_ISDIR(status.st_mode) ? (errno = ESTALE, -1) : 0;
    if (S_ISLNK(status.st_mode) ? readlinkat(entry, "", target, sizeof target - 1) < 0
                                : !S_ISDIR(status.st_mode))
        return errno = ESTALE, -1;
    if (strcmp(target, step->text.data))
        return errno = ESTALE, -1;
    if (!*step->other)
        return 0;
    int how = TREE_CLONE | O_CLOEXEC | AT_EMPTY_PATH | TREE_RECURSIVE;
    if ((*target ? mknod(step->other, S_IFREG, 0) : mkdir(step->other, 0)) < 0)
        return -1;
    scoped_fd place = open(step->other, O_PATH | O_CLOEXEC);
    scoped_fd cover = syscall(NR_OPEN_TREE, place, "", how);
    scoped_fd shown = cover < 0 ? -1 : syscall(NR_OPEN_TREE, entry, "", how & ~TREE_RECURSIVE);
    // Without root, the host's mounts below it can't be left out.
    if (shown < 0 && errno == EINVAL)
        shown = syscall(NR_OPEN_TREE, entry, "", how);
    if (shown < 0 || syscall(NR_MOVE_MOUNT, shown, "", place, "", MOVE_FROM_AND_TO_DESCRIPTORS) < 0)
        return -1;
    return syscall(NR_MOVE_MOUNT, cover, "", shown, "", MOVE_FROM_AND_TO_DESCRIPTORS);
}
