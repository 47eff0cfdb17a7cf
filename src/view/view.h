/* A view is a model seen through a spec: the spec's terms edit the model, and its mesh cuts each entry among ranks.
 * A view does not change once made. One whose spec only cuts costs the same for any size of model. */
#pragma once

#include "model/model.h"
#include "tensor/region.h"
#include "view/spec.h"

struct view {
    const struct model *model;
    const struct model *base; /* the model before the spec's edits; with arch=, before those that follow that term */
    struct spec spec;
    struct problems notes;
};

/* Takes over the spec, even if it fails, and holds the model. NULL on failure. */
struct view *view_make(const struct model *base, struct spec *spec, struct error *err);
void view_free(struct view *view);
/* Appends a line for each term that matches nothing and for each state that the ranks lack. */
void view_write_notes(struct view *view, struct buffer *out);

/* Stands for the view as a whole, in place of one of its ranks. */
#define WHOLE_VIEW (-1)

/* What one rank has of an entry. */
struct shard {
    const char *path;
    struct region region;
    const struct piece *piece; /* the stored piece that it is, in views/saved */
};

int64_t view_ranks(const struct view *view);
/* How many shards of the entry the rank has. Only in views/saved can that be more than one. */
size_t view_shard_count(const struct view *view, const struct entry *entry, int64_t rank);
/* Calls `visit` with each of them; what a shard points at is made in the arena. */
typedef void shard_visitor(void *context, const struct entry *entry, const struct shard *shard);
void view_each_shard(const struct view *view, const struct entry *entry, int64_t rank, struct arena *arena,
                     shard_visitor *visit, void *context);

/* The rest serves exports, which take a flat cut as a cut of axis 0. */

/* Whether the view's ranks can each have a part of the entry. */
bool view_can_cut(const struct view *view, const struct entry *entry);
/* Gives a rank's box of the entry, and false if a lower rank has the same box. */
bool view_distinct_box(const struct view *view, const struct entry *entry, int64_t rank, struct box *box);
/* How many different shards the view makes of the entry's parameter; with `of_entry`, of the entry itself. */
int64_t view_distinct_shards(const struct view *view, const struct entry *entry, bool of_entry);
/* The box of an entry that goes with a box of its parameter. */
struct box entry_box_for(const struct entry *entry, const struct box *of_param);
/* Whether a box of the parameter is the first of those that give the same box of the entry. */
bool entry_box_leads(const struct entry *entry, const struct box *of_param);
/* Whether a `split` term is about the parameter of this name. */
bool split_matches(const struct split *split, const char *fqn);
