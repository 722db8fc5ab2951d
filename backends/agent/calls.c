// FnCalls: commands that take turns in one sandbox, which is cleared between them.
//
// A call is started like any command, or is forked by the warm interpreter. That one gets a byte
// with four descriptors for each, and answers with a line. interpreter.py is the other side.
#include <dirent.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "kernel.h"
#include "paths.h"
#include "plan.h"
#include "process.h"

static struct process *live_interpreter(void) {
    struct process *process = first_process();
    while (process && (process->kind != INTERPRETER || process->exited))
        process = process->next;
    return process;
}

struct family all_but_the_interpreter(void) {
    const struct process *interpreter = live_interpreter();
    return (struct family){.namespace = -1, .is_all = true, .spared = interpreter ? interpreter->pid : 0};
}

int memory_file(struct text data) {
    scoped_fd fd = memfd_create("input", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    // Sealed, since the agent's memory is outside the call's limit.
    if (fd < 0 || !write_all(fd, data.data, data.length) || lseek(fd, 0, SEEK_SET) < 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE) < 0)
        return -1;
    return take_fd(&fd);
}

int fork_warm(struct process *call, const int streams[3], struct text settings) {
    struct process *interpreter = live_interpreter();
    if (!interpreter || interpreter->partner)
        return EPIPE;
    scoped_fd file = memory_file(settings);
    if (file < 0)
        return errno;
    int fds[] = {streams[0], streams[1], streams[2], file};
    _Alignas(struct cmsghdr) char space[CMSG_SPACE(sizeof fds)] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){(char[]){'.'}, 1},
                             .msg_iovlen = 1,
                             .msg_control = space,
                             .msg_controllen = sizeof space};
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_len = CMSG_LEN(sizeof fds);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(rights), fds, sizeof fds);
    if (sendmsg(interpreter->statuses.fd, &message, MSG_NOSIGNAL) < 0)
        return EPIPE;
    interpreter->partner = call;
    call->partner = interpreter;
    return 0;
}

void on_interpreter_line(struct process *interpreter, const char *line) {
    struct process *call = interpreter->partner;
    int status;
    if (call && sscanf(line, "%d %" SCNd64 " %" SCNd64, &status, &call->cpu_us, &call->max_rss_kib) == 3)
        leave_shell(call, status);
}

static int empty_folder(const char *path) {
    DIR *listing = opendir(path);
    if (!listing)
        return -1;
    int result = 0;
    for (struct dirent *entry; result == 0 && (entry = readdir(listing));) {
        char below[512];
        snprintf(below, sizeof below, "%s/%s", path, entry->d_name);
        if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, ".."))
            result = remove_tree(below);
    }
    int error = errno;
    closedir(listing);
    return errno = error, result;
}

// Ends and forgets the last call, empties the folders, and runs a plan that puts the next one's
// files there.
int handle_clear(struct reader *request, struct buffer *reply) {
    struct text folders = read_text(request), failed;
    struct text plan = read_text(request);
    if (request->bad)
        return EPROTO;
    for (struct process *call = first_process(); call; call = call->next)
        if (call->kind == CALL && call->key && !give_up(call))
            return NOT_YET;
    for (size_t at = 0; at < folders.length; at += strlen(folders.data + at) + 1)
        if (empty_folder(folders.data + at) < 0)
            return errno;
    int error = run_plan(plan, &failed);
    if (error)
        put_text(reply, failed.data, failed.length);
    return error;
}

static struct reader read_request(struct reader *request) {
    struct text text = read_text(request);
    return (struct reader){text.data, text.data + text.length, request->bad};
}

// Three requests in one: clear, spawn and wait.
int handle_call(struct reader *request, struct buffer *reply) {
    struct reader clear = read_request(request), spawn = read_request(request);
    struct reader wait = read_request(request), key = wait;
    if (!find_process(read_text(&key).data)) {
        int error = is_resting() ? NOT_YET : handle_clear(&clear, reply);
        if (error || (error = handle_spawn(&spawn, reply)))
            return error;
        buffer_clear(reply);
    }
    return handle_wait(&wait, reply);
}
