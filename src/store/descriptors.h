/* The one cache of descriptors for files that are only read. It never has more open than half of `ulimit -n`: the
 * least recently used is closed to make room, and when all are in use a thread waits. Safe from any thread. */
#pragma once

#include <stddef.h>
#include <sys/queue.h>

/* One file's entry in the cache. All zeros is a closed one. */
struct descriptor {
    enum { DESCRIPTOR_CLOSED, DESCRIPTOR_OPENING, DESCRIPTOR_OPEN } state;
    int fd, pins;
    TAILQ_ENTRY(descriptor) idle;
};

/* Opens the path if need be, and keeps `fd` valid until descriptor_unpin. Returns 0 or an errno value. Since this may
 * wait for other threads to unpin, a thread has at most one pin at a time. */
int descriptor_pin(struct descriptor *descriptor, const char *path);
void descriptor_unpin(struct descriptor *descriptor);
/* Nobody may have it pinned. */
void descriptor_close(struct descriptor *descriptor);

/* How many descriptors the cache may have open. It is at least 1. */
size_t descriptors_budget(void);
