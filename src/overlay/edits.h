/* The edits in an overlay, which are what `ckptfs edit` has stored. They form a stack: the writes that an edit rests on
 * are sealed beneath it, and all other writes apply to the model that the last edit gives. */
#pragma once

#include "model/surgery.h"
#include "overlay/overlay.h"

/* Stores the surgeries of one command in one transaction. Fails with EAGAIN if the overlay is no longer as it was when
 * it gave the model on which they were planned. */
int edits_store(struct overlay *overlay, const struct model *planned_on, const struct surgery *surgeries, size_t count,
                struct error *err);
/* Undoes the last such command, and returns how many edits it had. Fails if a later write rests on it. */
int edits_undo_last(struct overlay *overlay, struct error *err);

/* One thing that an overlay holds. */
struct overlay_record {
    int64_t changed_ns;  /* 0 if it was not recorded */
    const char *kind;    /* "primed", "written" or "edit" */
    const char *subject; /* a path, or an edit's option, without its dashes, and argument */
};

typedef VEC(struct overlay_record) overlay_records;

/* Lists them all, the oldest first, with their text in the arena. It does not look at the checkpoint, and so also works
 * where the overlay no longer fits. */
int overlay_list(const struct place *place, struct arena *arena, overlay_records *records, struct error *err);
