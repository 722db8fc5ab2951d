// Connects to a server on the sandbox's loopback, and treats the connection as a command.
#include <netinet/in.h>
#include <sys/socket.h>

#include "kernel.h"
#include "process.h"

// On loopback the kernel knows of a refusal by the time that connect returns.
static int connect_to(const void *address, socklen_t length) {
    int family = ((const struct sockaddr *)address)->sa_family, error = 0;
    scoped_fd fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || (connect(fd, address, length) < 0 && errno != EINPROGRESS))
        return -1;
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    return error ? (errno = error, -1) : take_fd(&fd);
}

static int open_connection(struct process *process, uint16_t port) {
    struct sockaddr_in four = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    struct sockaddr_in6 six = {AF_INET6, htons(port), 0, IN6ADDR_LOOPBACK_INIT, 0};
    int fd = connect_to(&four, sizeof four), error = errno;
    if (fd < 0 && (fd = connect_to(&six, sizeof six)) < 0)
        return error;
    if (!output_adopt(&process->outputs[0], fd) ||
        !input_adopt(&process->input, fcntl(fd, F_DUPFD_CLOEXEC, 0)))
        return errno;
    return 0;
}

int handle_connect(struct reader *request, struct buffer *reply) {
    struct text key = read_text(request);
    struct process *process = find_process(key.data);
    if (process)
        return answer_started(process, reply);
    process = new_process(CONNECTION, request);
    uint16_t port = read_number(request);
    struct text data = read_text(request);
    int error = request->bad ? EPROTO : open_connection(process, port);
    if (!error)
        input_write(&process->input, data.data, data.length);
    return settle_process(process, key, error, reply);
}
