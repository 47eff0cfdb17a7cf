/* A builder holds a model while it is being made. This header is private to src/model. */
#pragma once

#include "base/json.h"
#include "model/model.h"

/* The names of a model's records, which stay the same until a view renames or drops some. */
struct names {
    struct pool *pool;
    struct map params, extras;
    struct path_tree tree;
};

struct builder {
    struct model *model;
    const struct model *base; /* NULL while the saved model is put together */
    struct pool *pool;        /* holds the records that this builder makes */
    struct arena *arena;      /* of that pool */
    VEC(int64_t) touched;     /* the parameters that it has replaced */
};

/* Starts from a copy of the base, which costs a pointer for each page of records. */
void builder_begin(struct builder *builder, const struct model *base);
/* Gives the finished model. */
const struct model *builder_end(struct builder *builder) NEVER_NULL;

/* A heap for new values, which goes with the builder's pool. */
struct pickle *builder_heap(struct builder *builder) NEVER_NULL;
/* Copies are made in the builder's pool. A copied parameter has room for `more` further states. */
struct entry *builder_copy_entry(struct builder *builder, const struct entry *entry) NEVER_NULL;
struct param *builder_copy_param(struct builder *builder, const struct param *param, size_t more) NEVER_NULL;
/* These put a record in its place; NULL leaves a hole. The record must not change afterwards. */
void builder_put_param(struct builder *builder, int64_t number, const struct param *param);
void builder_put_extra(struct builder *builder, int64_t number, const struct entry *extra);
void builder_put_groups(struct builder *builder, struct groups groups);
/* Indexes the names again. Gives an FQN that two parameters now have, or NULL. */
const char *builder_index_names(struct builder *builder);

/* The weight's shape, or else that of a point-wise state; NULL if nothing shows it. */
const struct shape *param_find_shape(const struct param *param);
/* Sets an entry's `form` and `param_ndim` from the shape of its parameter, which may be NULL. */
void entry_relate(struct entry *entry, const struct shape *shape);
/* A state that the checkpoint does not have, without its tensor. */
struct entry *builder_new_state(struct builder *builder, const struct param *param, const char *state) NEVER_NULL;

/* priming.c: lists the missing states again, of all parameters or of those that the builder has touched. */
void builder_plan_missing(struct builder *builder, bool of_all);
/* lost.c: marks the parameters that have only some of their saved states, and reports each as damage. */
void builder_find_lost_states(struct builder *builder);
/* groups.c: replaces the groups by those that the JSON shows, or by the saved ones if it is NULL. */
int builder_replace_groups(struct builder *builder, const json_t *shown, struct error *err);
