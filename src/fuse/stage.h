/* A write in progress: its bytes collect in a nameless file, where no reader sees them, until they are committed.
 * Safe from any thread. */
#pragma once

#include "tree/tree.h"

/* For the file at `path`, or, with a NULL path, a temporary one in the folder `near`. A `fresh` stage starts empty;
 * any other starts as the file's present contents, which are copied when they are first needed. NULL on failure. */
struct stage *stage_new(const struct node *near, const char *path, bool fresh, struct error *err);
struct stage *stage_hold(struct stage *stage);
void stage_drop(struct stage *stage);

uint64_t stage_size(struct stage *stage);
bool stage_is_filled(struct stage *stage);
/* Whether it has changes that have not been committed. */
bool stage_is_dirty(struct stage *stage);
/* Whether anything has come through a mapping. */
bool stage_is_paged(struct stage *stage);
/* Whether another writer may go on from it: nothing has gone wrong with it. */
bool stage_is_sound(struct stage *stage);

ssize_t stage_read(struct stage *stage, uint64_t offset, size_t length, void *out, struct error *err);
/* A negative offset appends. The writer is 0 for the pages of a mapping. */
int stage_write(struct stage *stage, int64_t offset, size_t length, const void *bytes, pid_t writer, struct error *err);
int stage_truncate(struct stage *stage, uint64_t size, pid_t writer, struct error *err);

/* Whether it replaces the contents, and nothing has come through a mapping yet. */
bool stage_awaits_pages(struct stage *stage);
/* Its writer, if it holds a .npy header and nothing more; else 0. */
pid_t stage_awaits_data(struct stage *stage);

/* Commits it if it has changed; 1 if it did. A refused one keeps its bytes, since the writer may not be done.
 * `closer` is the process whose close this is, or 0. */
int stage_flush(struct stage *stage, pid_t closer, struct error *err);
/* A handle is gone. `replaces` if it was opened to replace the contents, which `touch` does not. */
void stage_finish(struct stage *stage, bool replaces);
/* Commits a temporary file to `path`, to which it belongs from then on. */
int stage_land(struct stage *stage, const char *path, struct error *err);
