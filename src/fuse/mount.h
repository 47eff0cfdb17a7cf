/* Serves a tree through FUSE. */
#pragma once

#include "tree/tree.h"

enum direct_io { DIRECT_IO_AUTO, DIRECT_IO_ON, DIRECT_IO_OFF };

struct mount_options {
    const char *point; /* It is a resolved path. */
    strings fuse;      /* These are the options that -o gave, one each. */
    enum direct_io direct_io;
    void (*ready)(void *context); /* It is called once the tree can be read. */
    void *context;
};

/* Returns when it has been unmounted, or a signal has ended it. */
int mount_serve(struct tree *tree, const struct mount_options *options, struct error *err);
/* Also clears a mount whose daemon has died. */
int mount_remove(const char *point, struct error *err);
/* Whether ckptfs is mounted on this resolved path. */
bool mount_is_ours(const char *point);
/* Whether some ckptfs mount reads a checkpoint at or below this resolved path. */
bool mount_reads_within(const char *folder);
/* The kernel remembers for a moment where the name of a saved tensor leads, since no write can change that. An edit
 * can, so if a mount shows the checkpoint at this resolved path, this waits until the kernel asks again. */
void mount_await_lookups(const char *checkpoint);
const char *mount_library_version(void);
