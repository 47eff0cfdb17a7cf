/* Writing to disk, for what ckptfs makes itself: never for a checkpoint. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "base/buffer.h"

/* Like mkdir -p. */
int disk_make_folders(const char *path, mode_t mode, struct error *err);
/* Like rm -rf; follows no link. */
void disk_remove_tree(const char *path);
/* Writes in full. A negative offset writes at the descriptor's position, as a pipe needs. */
int disk_write(int fd, const void *bytes, size_t length, int64_t offset, const char *name, struct error *err);
/* Makes a file, or a folder's entries, durable. */
int disk_sync(const char *path, struct error *err);
/* A private file without a name, which goes when it is closed. Returns the descriptor. */
int disk_open_scratch(const char *folder, struct error *err);
/* Appends a text file that the user named, which may be a pipe, as plain UTF-8. */
int disk_read_text(const char *path, struct buffer *text, struct error *err);

/* An absolute path without links, of which the end need not exist. The caller frees it. */
char *path_resolve(const char *path) NEVER_NULL;
char *path_parent(const char *path) NEVER_NULL;
/* Whether `inner` is `outer` or lies below it. Both are resolved paths. */
bool path_is_within(const char *inner, const char *outer);

/* If the file lies in memory (tmpfs), gives it its whole size, so that disk_map may be used on it. */
bool disk_prepare_mapping(int fd, uint64_t size);
/* Maps a range for writing, with its pages already allocated, so that no store can fault on a full disk. NULL if that
 * cannot be had. */
void *disk_map(int fd, uint64_t offset, size_t length);
