/* libfuse's low-level calls. Each handler translates a request for src/vfs, and replies once. */
#pragma once

#include <fuse_lowlevel.h>

#include "vfs/vfs.h"

/* This unlisted attribute of the root tells `unmount` which process to wait for. */
#define DAEMON_ATTRIBUTE "user.ckptfs.daemon"

/* The user data of a session. */
struct server {
    struct vfs *vfs;
    struct vfs_options vfs_options;
    struct fuse_session *session;
    const struct mount_options *options;
    atomic_bool owes_mmap_flag; /* It is private to direct_mmap.c. */
};

/* It has every handler but `init`. */
extern const struct fuse_lowlevel_ops OPERATIONS;
