// Runs plans: lists of steps that plan.py writes. All policy is there; each step here is one
// system call or a few.
#pragma once

#include "wire.h"

// Steps pass descriptors to later steps, and to the agent, in numbered slots.
enum { SLOT_COUNT = 256 };

// The descriptor in a slot, or -1.
int slot_fd(int64_t slot);

// Returns 0, or the errno of the step that failed and its purpose.
int run_plan(struct text plan, struct text *failed);

// A step has the same fields whatever it does. plan.py says what each means.
struct step {
    const char *path;
    struct text text;
    const char *other;
    int64_t a, b, c;
};

// For the files that implement steps. Each step returns -1 and sets errno on failure.
int fill_slot(int64_t slot, int fd);
typedef int step_function(const struct step *step);
step_function step_mount, step_clone_tree, step_attach, step_unmount, step_pivot;
step_function step_enter_mounts, step_pin, step_measure, step_check_unused, step_check_links;
step_function step_mount_image, step_copy_out, step_hasten_ends, step_gauge;
step_function step_offer, step_load_module, step_switch_root, step_enter_folder, step_netlink,
    step_set_clock, step_reseed, step_say_file, step_mount_device, step_sync, step_copy_memory;
step_function step_new_userns, step_enter_userns, step_act_as, step_become, step_capabilities,
    step_seccomp, step_landlock_new, step_landlock_allow, step_landlock_enforce;
