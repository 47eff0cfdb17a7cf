/* Shared by the files of the FUSE layer. A handler translates, calls the tree, and replies once.
 *
 * The kernel's caches are kept true in three ways. Names and attributes of what can change are never cached. A file
 * whose layout can change (an export) gets a new inode for each version, so that an open one stays whole. A tensor's
 * file keeps its inode, and its cached pages are dropped when its value changes. */
#pragma once

#define FUSE_USE_VERSION 35
#include <fuse_lowlevel.h>

#include "fuse/mount.h"
#include "tree/attributes.h"
#include "tree/reader.h"

/* The root's unlisted attribute by which `unmount` knows whom to wait for. */
#define DAEMON_ATTRIBUTE "user.ckptfs.daemon"

/* A file that exists only as a write in progress: a missing state, or a writer's temporary file. */
enum phantom { PHANTOM_NOT, PHANTOM_PENDING, PHANTOM_TEMPORARY };

/* All its fields are under the server's lock. */
struct inode {
    char *path;
    uint64_t lookups, incarnation;
    int opens, writers;
    bool listed; /* it is the one that the path leads to */
    struct inode *newer, *older;

    struct stat last;    /* what it was when last seen */
    int64_t cached_time; /* of the version that the page cache may hold */
    struct node export;  /* of an export's file: the version that it stands for; else it has no scene */

    struct stage *stage; /* a write in progress */
    enum phantom phantom;
    pid_t mapper;  /* the process that began the stage, if it may map it */
    pid_t awaited; /* has closed it after a .npy header, and will open it again */
};

typedef VEC(struct inode *) inodes;

struct handle {
    struct inode *inode;
    struct handle *newer, *older;
    pthread_mutex_t lock;
    struct reader *reader; /* NULL for a writer */
    int64_t moment;        /* of the overlay, when the reader was last found current */
    bool follows;          /* it shows a write at once, as a tensor's file does */
    struct stage *stage;
    int flags;     /* of a writer's open */
    pid_t process; /* that made it */
    atomic_bool closed_early;
    char *path;
    children list; /* of a folder */
    struct arena arena;
};

struct server {
    struct tree *tree;
    const struct mount_options *options;
    struct fuse_session *session;
    bool direct_io;
    mode_t visible; /* the permission bits that the checkpoint's own would give others */
    uid_t uid;
    gid_t gid;

    pthread_mutex_t lock;
    struct inode root, *newest;
    struct handle *newest_handle;
    struct map by_path;
    inodes phantoms, open_files;
    /* The last few files that a process is about to create with O_EXCL, and so must go on not seeing. */
    struct promise {
        pid_t pid;
        ino_t file;
    } promises[1024];
    size_t promised;

    pthread_cond_t wake, swept;
    uint64_t asked, answered; /* rounds of the watcher */
    bool stopping, watcher_stuck;
};

static inline struct server *server_of(fuse_req_t request)
{
    return fuse_req_userdata(request);
}

static inline struct handle *handle_of(const struct fuse_file_info *info)
{
    return (struct handle *)(uintptr_t)info->fh; /* NOLINT(performance-no-int-to-ptr): FUSE's own convention */
}

/* inodes.c. Functions that end in _locked need the server's lock; the others take it. */
struct inode *inode_of(struct server *server, fuse_ino_t number);
fuse_ino_t inode_number(const struct server *server, const struct inode *inode);
/* The caller frees these. A NULL name gives the inode's own path. */
char *inode_path(struct server *server, fuse_ino_t number, const char *name) NEVER_NULL;
struct inode *inode_for_locked(struct server *server, const char *path, uint64_t incarnation);
void inode_unlist_locked(struct server *server, struct inode *inode);
void inode_rename_locked(struct server *server, struct inode *inode, const char *path);
void inode_set_phantom_locked(struct server *server, struct inode *inode, enum phantom phantom);
void inode_count_open_locked(struct server *server, struct inode *inode, int change);
/* Frees it if nothing refers to it. */
void inode_settle_locked(struct server *server, struct inode *inode);
struct handle *handle_new(struct server *server, struct inode *inode, const char *path) NEVER_NULL;
void handle_free(struct server *server, struct handle *handle);
/* Also the handles that the kernel never released. What they had not committed is dropped. */
void inodes_free(struct server *server);

/* attributes.c */
/* The inode number that users see: the same on every mount, and in readdir. */
ino_t serial_of(const char *path);
void fill_attributes(const struct server *server, const char *path, enum node_type type, bool writable, uint64_t size,
                     int64_t time_ns, struct stat *status);
/* Fills in an entry and counts the lookup; the caller must reply with it. Returns an errno value, or 0. */
int look_up(struct server *server, const char *path, pid_t asker, struct fuse_entry_param *entry);
void get_attributes(struct server *server, fuse_ino_t number, pid_t asker, struct stat *status, double *timeout);
uint64_t incarnation_of(const struct node *node);
/* Hides a file from one process until that process creates it. */
void hide_until_created(struct server *server, const char *path, pid_t pid, bool hidden);

/* watcher.c: drops the cached pages of open tensors that have changed. */
void *watch(void *server);
/* Has it look now, and waits a moment for it. */
void watcher_catch_up(struct server *server);

void add_read_operations(struct fuse_lowlevel_ops *operations);
void add_write_operations(struct fuse_lowlevel_ops *operations);

/* writers.c */
bool may_map(int flags);
/* The inode's count of writers must include it already. */
void attach_writer(struct server *server, struct inode *inode, const char *path, struct stage *stage, pid_t process,
                   struct fuse_file_info *info);
/* Whether this close must not commit, since the writer will go on. */
bool closes_early(struct server *server, struct handle *handle, pid_t closer);
/* NULL if the handle reads the stored value. The caller drops it. */
struct stage *stage_to_read(struct server *server, const struct handle *handle);
/* Returns an errno value, or 0. */
int open_for_writing(struct server *server, struct inode *inode, const char *path, pid_t opener,
                     struct fuse_file_info *info);
/* Drops a lone .npy header whose writer has gone without coming back for the data. */
void abandon_header(struct server *server, const char *path, pid_t asker);
void close_writer(struct server *server, struct handle *handle);
