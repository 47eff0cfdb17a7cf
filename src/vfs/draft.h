/* A draft is a file that is being written. Its bytes collect in a nameless scratch file, and a commit validates them
 * and stores them in the overlay. The draft of a temporary file has no target, and is committed only by a rename.
 * Every refusal is noted in problems.txt as well as returned. Safe from any thread.
 *
 *                  truncate to 0              extend, with no data
 *     open ► CLEAN ─────────────► EMPTY ────────────────────────► SIZED
 *            ▲   │                  │ write                         │ write
 *     commit │   │ write            ▼                               │
 *            │   └──────────────► CHANGED ◄─────────────────────────┘
 *            └───────────────────── │   ▲
 *                    refused commit ▼   │ write
 *                                  REFUSED
 *
 * SIZED commits as CHANGED does, and it also follows from extending a lone .npy header. A truncation to 0 leads to
 * EMPTY from any state. A lost write, a killed writer or a lack of memory leads from any state to FAILED, which is
 * final. */
#pragma once

#include "tree/reader.h"

enum draft_state {
    DRAFT_CLEAN,   /* It has nothing that is not stored. */
    DRAFT_EMPTY,   /* Shells and dd close such a file once before they write, so a commit passes over it. */
    DRAFT_SIZED,   /* It has a length but no data, as a file has that is about to be mapped. */
    DRAFT_CHANGED, /* It has bytes that are not stored. */
    DRAFT_REFUSED, /* Its bytes are not a valid value. They are kept, since the writer may not have finished. */
    DRAFT_FAILED,  /* Some of its bytes are missing, so it must never be stored. */
};

/* Starts from the contents of the file at `path`, which is empty for a missing state. With a NULL path, it starts an
 * empty temporary file in the folder `node`. It takes over the node. */
struct draft *draft_new(struct node *node, const char *path) NEVER_NULL;
/* Ends a draft that nobody has open. It commits one that is SIZED or CHANGED, and notes one that is EMPTY. It
 * has a memory guard of its own. */
void draft_finish(struct draft *draft);
void draft_free(struct draft *draft);

/* These two take no lock. */
enum draft_state draft_state(const struct draft *draft);
uint64_t draft_size(const struct draft *draft);
/* Whether a writer that opens the same path without truncating it may go on in this draft. */
bool draft_is_shareable(struct draft *draft);
/* Whether it holds a .npy header and none of the data that must follow. */
bool draft_is_lone_header(struct draft *draft);

/* Empties it, for an open with O_TRUNC or O_EXCL. */
void draft_restart(struct draft *draft, bool is_mappable);
/* Holds on to a value that was removed to make way for this draft, and stores it again if the draft fails. */
void draft_set_fallback(struct draft *draft, struct reader *removed);
/* Makes it a temporary file, so that closing it stores nothing. */
void draft_drop_target(struct draft *draft);

/* Returns the count of bytes. */
ssize_t draft_read(struct draft *draft, uint64_t offset, size_t length, void *out, struct error *err);
/* A negative offset appends. */
int draft_write(struct draft *draft, int64_t offset, size_t length, const void *bytes, struct error *err);
int draft_truncate(struct draft *draft, uint64_t size, struct error *err);
/* Makes it FAILED if it has changes, since even the right size does not show that a killed writer had finished. */
void draft_abort(struct draft *draft);

/* Stores its changes durably, if it has any and it has a target. */
int draft_commit(struct draft *draft, struct error *err);
/* Commits a temporary file to `path`, which is its target from then on. */
int draft_commit_as(struct draft *draft, const char *path, struct error *err);
