#include "census.h"

#include <dirent.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernel.h"

typedef void visitor(pid_t pid, int thread_folder, void *context);

static void for_each_thread(visitor *visit, void *context) {
    DIR *processes = opendir("/proc");
    for (struct dirent *process; processes && (process = readdir(processes));) {
        char path[32];
        pid_t pid = atoi(process->d_name);
        snprintf(path, sizeof path, "/proc/%d/task", pid);
        DIR *threads = pid > 1 ? opendir(path) : NULL;
        for (struct dirent *thread; threads && (thread = readdir(threads));) {
            if (thread->d_name[0] == '.')
                continue;
            scoped_fd folder = openat(dirfd(threads), thread->d_name, O_PATH | O_CLOEXEC);
            visit(pid, folder, context);
        }
        if (threads)
            closedir(threads);
    }
    if (processes)
        closedir(processes);
}

static void note_run_delay(pid_t pid, int thread_folder, void *context) {
    (void)pid;
    int64_t *longest = context, delay;
    char line[96] = {0};
    scoped_fd fd = openat(thread_folder, "schedstat", O_RDONLY | O_CLOEXEC);
    if (read(fd, line, sizeof line - 1) > 0 && sscanf(line, "%*s %" SCNd64, &delay) == 1 &&
        delay > *longest)
        *longest = delay;
}

int64_t longest_run_delay_ns(void) {
    int64_t longest = 0;
    for_each_thread(note_run_delay, &longest);
    return longest;
}
