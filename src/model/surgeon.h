/* What the files that apply a surgery share. This header is private to src/model. */
#pragma once

#include "model/surgery.h"

/* A parameter of the new model. Its entries are copies that may be changed, and they keep their old paths. */
struct new_param {
    struct param param;
    const struct param *source; /* in the base; NULL if it is made from none */
    bool is_dropped;
    int64_t tie;             /* is the same for all the names of one weight */
    int64_t place, sequence; /* order the model; a place that is odd lies between two of the base's */
    int64_t turn;            /* likewise for the optimizer, together with the source's position */
};

struct surgeon {
    const struct model *base;
    const struct surgery *surgery;
    int64_t changed_ns;
    VEC(struct new_param *) params; /* first those of the base, by their numbers */
    VEC(struct entry) extras;       /* one that was dropped has no path */
    VEC(struct param_group) groups;
    bool moves_members; /* The groups no longer list the same parameters. */
    bool loses_order;   /* Nothing shows where the trainer would list one of them. */
    struct value config;

    struct arena *arena; /* These two last as long as the new model. */
    struct pickle *heap;
    struct arena scratch;
};

/* surgery_steps.c */
int surgeon_apply_step(struct surgeon *surgeon, const json_t *step, struct error *err);
struct new_param *surgeon_add_param(struct surgeon *surgeon, const struct param *source);
/* surgery_keys.c: makes the flat keys, the optimizer's own names and the modules' metadata follow the parameters. The
 * list has those that stay, in the optimizer's order. */
void surgeon_follow_names(struct surgeon *surgeon, struct new_param **list, size_t count, struct provenance *from);
