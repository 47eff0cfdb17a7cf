/* The tables that the files of this folder share. A function whose name ends in _locked needs `vfs->lock`, and the
 * others take it. That lock is never held while the tree or a draft is at work. */
#pragma once

#include <sys/queue.h>

#include "vfs/draft.h"
#include "vfs/hints.h"
#include "vfs/vfs.h"

/* All of its fields are under `vfs->lock`. */
struct inode {
    LIST_ENTRY(inode) all;
    struct vfs *vfs;
    char *path;
    uint64_t references; /* These are the kernel's lookups, the handles, and the draft's users. */
    bool is_listed;      /* Its path leads to it, in `vfs->drafts` if it has a draft, and else in `vfs->stored`. */
    struct stat status;  /* It is what the tree last said of this version. */

    uint64_t version;
    bool is_name_cached;     /* The kernel may open it without a lookup. */
    struct reader *contents; /* While it is open for reading, this holds its value. */
    size_t readers;

    /* The draft stays for as long as it has users: handles, hints, calls in progress, and the name of a temporary file.
     * A user may read `draft` without the lock. */
    struct draft *draft;
    size_t users;
    bool is_temporary;
    LIST_ENTRY(inode) temporaries;
};

struct handle {
    LIST_ENTRY(handle) all;
    struct inode *inode;

    struct reader *reader; /* A file that is open on a stored value has this. */

    struct draft *draft; /* A file that is open on a draft has these. */
    int flags;
    pid_t opener;                         /* It is the process that opened the file. */
    _Atomic pid_t writer, writing_thread; /* They made the last change through this handle. */
    atomic_bool is_handed_on;             /* The writer will open the file again, so this release commits nothing. */

    children names; /* A folder has these. */
    struct arena arena;
};

struct vfs {
    struct tree *tree;
    const struct vfs_options *options;
    struct privacy *privacy;
    struct inode *root;
    bool is_run;
    uid_t uid;
    gid_t gid;

    struct lock lock;
    struct map stored, drafts; /* Each leads from a path to an inode. */
    LIST_HEAD(, inode) inodes, temporaries;
    LIST_HEAD(, handle) handles;
    struct hints hints;
};

/* inodes.c */
/* The path of a child, or with a NULL name the inode's own. The caller frees it. */
char *inode_path(struct vfs *vfs, const struct inode *inode, const char *name) NEVER_NULL;
/* The new inode is listed in place of any other of its kind. It has one reference. With a draft, that is a use, as from
 * inode_use_locked. */
struct inode *inode_new_locked(struct vfs *vfs, const char *path, struct draft *draft) NEVER_NULL;
void inode_list_locked(struct vfs *vfs, struct inode *inode);
/* Accepts NULL. */
void inode_unlist_locked(struct vfs *vfs, struct inode *inode);
/* Makes this call a user of the inode's draft and returns the inode. It returns NULL for NULL, or if there is no draft.
 * The use ends by itself if memory runs out. That takes the lock, so allocate nothing until the lock is released. */
struct inode *inode_use_locked(struct inode *inode);
/* The same for the draft that is listed at a path. */
struct inode *inode_use_draft_at(struct vfs *vfs, const char *path);
/* Ends this call's use, and the draft with its last. This and the next two accept NULL. */
void inode_unuse(struct inode *inode);
/* Passes this call's use to something that outlives the call: a handle, a hint or a temporary name. */
void inode_hand_over(struct inode *inode);
/* Does the reverse, and returns the inode. */
struct inode *inode_take_back(struct inode *inode);
struct handle *handle_new_locked(struct vfs *vfs, struct inode *inode) NEVER_NULL;

/* lookup.c */
/* Differs whenever the bytes of a file do, except for a report, which is never cached. */
uint64_t version_of(const struct node *node);
/* The number that users see. It is the same for every version of a file, and on every mount. */
ino_t inode_number_of(const char *path);
void describe_node(const struct vfs *vfs, const char *path, const struct node *node, struct stat *status);
/* Gives the kernel a reference to the inode of a draft. */
void enter_draft(struct vfs *vfs, struct inode *inode, struct vfs_entry *entry);
/* The same for the stored file or folder at a path. */
int enter_stored(struct vfs *vfs, const char *path, struct vfs_entry *entry, struct error *err);

/* writing.c */
int open_draft(struct vfs *vfs, struct inode *inode, int flags, pid_t thread, struct vfs_file *file, struct error *err);
void release_draft(struct handle *handle);
/* Whether the name is one that writers give to temporary files, and no file of the tree has it. */
bool path_suits_temporary_file(struct vfs *vfs, const char *path);
