// The steps that build a sandbox's tree of mounts.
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
