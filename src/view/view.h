/* A snapshot seen through a spec. A view only makes regions, and does not change once made. */
#pragma once

#include "overlay/snapshot.h"
#include "tensor/region.h"
#include "view/spec.h"

/* An entry as the view has it. */
struct member {
    const char *path, *fqn;
    const struct entry *entry;  /* that it is named after */
    const struct entry *source; /* that gives its values: the entry, or its master */
    struct region whole;        /* no tensor for a JSON value */

    const struct shape *parameter; /* the shape that a sharding cuts */
    enum state_form form;          /* FORM_UNKNOWN if it has no exact cut */
    int split_axis;                /* for tensor parallelism, or -1 */
};

struct view_parameter {
    const char *fqn, *path;
    const struct parameter *parameter;
    const struct member *weight;       /* or NULL */
    VEC(const struct member *) states; /* but for the missing ones */
};

struct view {
    struct snapshot *snapshot;
    struct spec spec;
    VEC(struct member) members;
    struct map by_path;
    VEC(struct view_parameter) parameters;
    json_t *groups;
    struct problems problems;
    struct arena arena;
};

/* Takes over the spec, and holds the snapshot. NULL on failure. */
struct view *view_make(struct snapshot *snapshot, struct spec *spec, struct error *err);
void view_free(struct view *view);

/* What `only` and `skip` say of a path, and what `rename` makes of a name. */
bool view_keeps(const struct view *view, const char *path);
const char *view_renamed(const struct view *view, const char *fqn, struct arena *arena);

/* Whether it is a tensor that is there to be read. */
bool member_is_present(const struct member *member);

/* A rank's region of a member; its coordinates go into the arena. False if the rank has none. */
bool view_cut(const struct view *view, const struct member *member, int64_t rank, struct arena *arena,
              struct region *region);
/* For exports: the box of a rank, with a flat cut taken as one of axis 0. False if a lower rank has the same box. */
bool view_distinct_box(const struct view *view, const struct member *member, int64_t rank, struct box *box);
/* How many different shards the view makes of the member's parameter. */
int64_t view_distinct_shards(const struct view *view, const struct member *member);
/* Whether a box of the parameter is the first of those that share their box of the state. */
bool member_box_leads(const struct member *member, const struct box *of_parameter);
/* The box of a state that goes with a box of its parameter. */
struct box member_box_for(const struct member *member, const struct box *of_parameter);

/* Whether a path matches one of the globs; `*` crosses '/', and a folder's own path matches what is in it. */
bool globs_match(const strings *globs, const char *path);
