/* The tree as a file system, with inodes, open files and writes. It knows nothing of libfuse. Safe from any thread.
 *
 * An inode stands for one value of a file, so whoever has it open or mapped keeps that value, and the kernel's cached
 * pages never need to be taken back. After a write, the name leads to a new inode. A file that is being written has an
 * inode of its own too (see vfs_open), so a writer never disturbs the size or the pages that readers see.
 *
 * `thread` is the id of the calling thread, or 0 if the daemon cannot see it. On failure, `err->code` is the errno
 * value for the caller.
 *
 * Any call may run out of memory (see base/unwind.h), except vfs_forget, vfs_release, and vfs_read once it has
 * delivered. The file system stays usable, but a draft that the call was working on is never stored. */
#pragma once

#include "tree/reader.h"

/* The longest that the kernel may cache a name or an attribute. */
#define CACHE_SECONDS 1.0

struct inode;
struct handle;

struct vfs_options {
    bool is_shared;     /* Other users can reach the mount. */
    bool direct_io;     /* Reads bypass the page cache. */
    bool caches_mapped; /* That does not hold for the kinds of file that their readers map. */
};

/* The tree must outlive it. */
struct vfs *vfs_new(struct tree *tree, const struct vfs_options *options) NEVER_NULL;
/* Also frees the handles that were never released, and drops what they had not committed. */
void vfs_free(struct vfs *vfs);
struct inode *vfs_root(struct vfs *vfs);

/* An inode's attributes, and the time for which the kernel may cache them and the name. */
struct vfs_entry {
    struct inode *inode;
    struct stat status;
    double status_seconds, name_seconds;
};

/* vfs_lookup, vfs_mkdir and vfs_create each give a reference to the inode, which vfs_forget takes back. */
int vfs_lookup(struct vfs *vfs, struct inode *folder, const char *name, pid_t thread, struct vfs_entry *entry,
               struct error *err);
void vfs_forget(struct vfs *vfs, struct inode *inode, uint64_t references);
void vfs_getattr(struct vfs *vfs, struct inode *inode, struct vfs_entry *entry);
int vfs_readlink(struct vfs *vfs, struct inode *inode, struct buffer *target, struct error *err);
/* With `length_only`, the value may be a placeholder of the right length. */
int vfs_getxattr(struct vfs *vfs, struct inode *inode, const char *name, bool length_only, struct buffer *value,
                 struct error *err);
/* Each name ends in a NUL. */
void vfs_listxattr(struct vfs *vfs, struct inode *inode, struct buffer *names);
/* Accepts the names that vfs_listxattr gives, since `cp -a` brings them back, and keeps nothing. */
int vfs_setxattr(const char *name, struct error *err);
struct statvfs;
/* The room is that of the disk which writes go to. */
void vfs_statfs(struct vfs *vfs, struct statvfs *disk);

struct handle *vfs_opendir(struct vfs *vfs, struct inode *inode) NEVER_NULL;
/* Takes one name, of whose status only the type and the inode number are set. It returns false once it is full. */
typedef bool vfs_name_sink(void *context, const char *name, const struct stat *status, size_t next_position);
/* Position 0 reads the folder afresh. Calls on one handle must not overlap. */
int vfs_readdir(struct vfs *vfs, struct handle *handle, size_t position, vfs_name_sink *sink, void *context,
                struct error *err);

/* An open file, and how the kernel must treat its caches. */
struct vfs_file {
    struct handle *handle;
    bool direct_io, keeps_pages, needs_flush;
    bool has_new_status; /* The attributes that the kernel has cached are out of date. */
};

/* An open for writing first fails with ESTALE. The kernel then looks the name up once more, is given the inode of the
 * draft, and opens that. The program sees none of this. */
int vfs_open(struct vfs *vfs, struct inode *inode, int flags, pid_t thread, struct vfs_file *file, struct error *err);
int vfs_create(struct vfs *vfs, struct inode *folder, const char *name, int flags, pid_t thread,
               struct vfs_entry *entry, struct vfs_file *file, struct error *err);
/* NULL for a file that is being written. The caller drops it. */
struct reader *vfs_hold_reader(struct handle *handle);
/* As reader_read. */
int vfs_read(struct handle *handle, uint64_t offset, size_t length, reader_delivery *deliver, void *context,
             struct error *err);
/* `is_page` says that the kernel is writing back a mapping. */
int vfs_write(struct handle *handle, uint64_t offset, size_t length, const void *bytes, bool is_page, pid_t thread,
              struct error *err);
/* The handle is NULL for a truncation by name. */
int vfs_truncate(struct vfs *vfs, struct inode *inode, struct handle *handle, uint64_t size, pid_t thread,
                 struct error *err);
/* Comes with each close of a descriptor, and commits unless the writer will go on. */
int vfs_flush(struct vfs *vfs, struct handle *handle, pid_t thread, struct error *err);
int vfs_fsync(struct handle *handle, struct error *err);
/* Comes once the last descriptor and mapping of a file or folder are gone. */
void vfs_release(struct vfs *vfs, struct handle *handle);

/* Primes a parameter, or lists a view. */
int vfs_touch(struct vfs *vfs, struct inode *inode, struct error *err);
int vfs_mkdir(struct vfs *vfs, struct inode *folder, const char *name, struct vfs_entry *entry, struct error *err);
/* It serves both unlink and rmdir. */
int vfs_remove(struct vfs *vfs, struct inode *folder, const char *name, pid_t thread, struct error *err);
int vfs_rename(struct vfs *vfs, struct inode *folder, const char *name, struct inode *new_folder, const char *new_name,
               bool exchanges, struct error *err);
