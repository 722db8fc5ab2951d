// Files of the kernel that the agent reads when a script has ended, so that the node need not:
// agents run on every core, and the node on one.
#include <string.h>

#include "agent.h"
#include "kernel.h"
#include "plan.h"

enum { MAX_GAUGES = 8, MAX_READING_BYTES = 2048 };

static struct {
    int fd;
    char name[32];
} gauges[MAX_GAUGES];
static int count;

int step_gauge(const struct step *step) {
    const char *name = basename(step->path);
    if (count == MAX_GAUGES || strlen(name) >= sizeof gauges->name)
        return errno = ERANGE, -1;
    if ((gauges[count].fd = open(step->path, O_RDONLY | O_CLOEXEC)) < 0)
        return -1;
    strcpy(gauges[count++].name, name);
    return 0;
}

// One that can't be read is left to the node.
void put_readings(struct buffer *reply) {
    for (int i = 0; i < count; i++) {
        char reading[MAX_READING_BYTES];
        ssize_t length = pread(gauges[i].fd, reading, sizeof reading, 0);
        if (length > 0) {
            put_text(reply, gauges[i].name, strlen(gauges[i].name));
            put_text(reply, reading, length);
        }
    }
}
