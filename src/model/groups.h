/* An optimizer's groups, as state dicts hold them and as param_groups.json shows them. */
#pragma once

#include "base/json.h"
#include "model/model.h"

/* The parameters of each group, in order. Free it with members_free(). */
struct members {
    param_list all; /* as model_optimized() gives them */
    size_t *starts; /* where each group starts among them, and last where those without a group do */
};

void members_find(const struct model *model, struct members *members);
void members_free(struct members *members);

static inline size_t members_count(const struct members *members, size_t group)
{
    return members->starts[group + 1] - members->starts[group];
}

static inline const struct param *members_at(const struct members *members, size_t group, size_t index)
{
    return members->all.at[members->starts[group] + index];
}

/* Whether the groups still list just what the saved ones did, so that positions mean what they did. */
bool members_are_as_saved(const struct model *model);

/* The options of a group; absent for NONE and for a number past the last group. */
struct value group_options(const struct model *model, int64_t group);
/* Whether the key is `params` or `param_names`, which list a group's members and are no options. */
bool is_member_key(const char *key);
/* The list of a group's FQNs, made in the heap. */
struct value group_fqns(const struct members *members, size_t group, struct pickle *heap);
/* The dict of a group, made in the heap, with this value for `params`. Its `param_names` follow any edit of names. */
struct value group_value(const struct model *model, const struct members *members, size_t group, struct value params,
                         struct pickle *heap);
/* The list of all groups with FQNs for `params`, made in the heap. */
struct value groups_value(const struct model *model, struct pickle *heap);
/* The same as JSON. The caller owns it. */
json_t *groups_to_json(const struct model *model) NEVER_NULL;
/* Whether two models of one checkpoint have the same groups, with the same members under the same names. */
bool groups_equal(const struct model *a, const struct model *b);

/* A copy of a dict, made in the heap, in which the key has this value. An absent value takes the key out. */
struct value dict_with(struct pickle *heap, struct value dict, const char *key, struct value value);
/* Adds a new key to a dict that is being made in the heap. */
void dict_add(struct pickle *heap, struct value dict, const char *key, struct value value);
