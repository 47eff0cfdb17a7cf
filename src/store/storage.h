/* How many reads to have in flight at once. Slow storage is recognised by how long recent calls to it have taken. */
#pragma once

#include <stdbool.h>

#include "base/threads.h"

/* Records a call that began at monotonic_ns() `started` and has just moved this many bytes. */
void storage_note_call(int64_t started, size_t bytes);
/* Whether recent calls have waited on storage, so that more of them at once would help. */
bool storage_is_slow(void);
/* How many threads a job that reads a lot should use. */
size_t storage_width(void);
/* Like parallel_for at that width, which it widens if the storage turns out to be slow. The tasks' worker numbers are
 * below MOST_THREADS. */
int storage_for(size_t count, parallel_task *task, void *context, struct error *err);
/* Allows only one read at a time, whatever the storage. This is for measuring. */
void storage_forbid_overlap(void);
