/* What the files that each plan some options share. This header is private to src/surgery. */
#pragma once

#include "surgery/plan.h"

struct planner {
    struct edit_plan *plan;
    const struct edit_request *request;
    const struct model *model; /* as the earlier requests have left it */
    struct surgery *surgery;
    struct arena *arena; /* These two last as long as the plan. */
    struct pickle *heap;

    const char *config_path; /* NULL if there is no config.json */
    struct value config;
    bool config_is_args;    /* Megatron's arguments stand in for it. */
    bool config_is_outside; /* It is that of --hf-assets, and no step has brought it in yet. */
};

typedef int option_planner(struct planner *planner, const char *argument, struct error *err);

option_planner plan_resize, plan_reset_state, plan_drop, plan_rename, plan_tie, plan_drop_layer, plan_copy_layer,
    plan_set, plan_lr_scale;

/* plan.c: steps. */
/* Appends a step about a parameter, which may be NULL, and gives it to be filled in. */
json_t *planner_step(struct planner *planner, const char *action, const char *fqn);
/* Gives a weight, a state or an extra the tensor of this recipe, which it takes over. NULL drops a state. */
json_t *planner_tensor(struct planner *planner, const struct entry *entry, json_t *recipe);
/* Gives an extra a plain value, or puts one at the end of these keys within it. `keys` may be NULL. */
void planner_value(struct planner *planner, const char *path, const strings *keys, struct value value);
void planner_option(struct planner *planner, size_t group, const char *key, struct value value);
void planner_report(struct planner *planner, const char *path, const char *format, ...) PRINTF_LIKE(3);
void planner_note(struct planner *planner, const char *format, ...) PRINTF_LIKE(2);
/* The value as Python's json would write it, on one line. */
const char *planner_json(struct planner *planner, struct value value) NEVER_NULL;

/* plan.c: recipes. */
json_t *recipe_of_value(struct planner *planner, struct tensor *value) NEVER_NULL;
json_t *recipe_of_fill(const void *element, enum dtype dtype) NEVER_NULL;
json_t *recipe_of_range(int64_t start, int64_t count) NEVER_NULL;
/* The axis of an entry that runs along one of its parameter's, or -1. Fails for a state of unknown form. */
int entry_axis(const struct entry *entry, int axis, int *own, struct error *err);

/* select.c */
/* The path under which a parameter is reported. */
const char *param_path(struct planner *planner, const struct param *param) NEVER_NULL;
/* Whether a glob matches its FQN or the path of its weight. */
bool glob_names_weight(struct planner *planner, const char *glob, const struct param *param);
/* Whether it matches the parameter's folder under optim/, or all that is in it. */
bool glob_names_folder(struct planner *planner, const char *glob, const struct param *param);
/* Finds a parameter by its FQN, with or without "model/" before it. */
const struct param *find_param(const struct model *model, const char *name);
/* The parameter that a name stands for which config.json implies and the files leave out, or NULL. */
const struct param *find_implied_owner(struct planner *planner, const char *name);
/* Whether it is the name of a head that `tie_word_embeddings` speaks of. */
bool is_head(const char *fqn);
/* Always fails, with the nearest name. */
int no_such_name(struct planner *planner, const char *name, struct error *err);
/* Lists all the names of a parameter's weight, the one that the optimizer knows first. It may read weights. */
void find_tie(struct planner *planner, const struct param *param, param_list *names);
/* Fails if states could belong to any parameter, since then none can be moved with its weight. */
int check_states_are_named(const struct model *model, struct error *err);
/* Fails if the parameter has states that are no plain tensors. */
int check_states_are_plain(const struct param *param, struct error *err);

/* names.c: drops a parameter. If a name of its weight stays, by the flags, that one takes over the states. */
void plan_dropping(struct planner *planner, const struct param *param, const bool *dropped);

/* optimizer.c: what becomes of a rate that is changed in the groups alone; NULL if the run has no scheduler. */
const char *rate_warning(const struct model *model);

/* config.c */
int config_find(struct planner *planner, struct error *err);
/* `section` is the key of a nested config, or NULL for the top. */
void config_set(struct planner *planner, const char *section, const char *key, struct value value);
/* Brings in the config.json of --hf-assets, if that is the one in use. */
void config_bring_in(struct planner *planner);
void config_follow_size(struct planner *planner, const param_list *names, int axis, int64_t old, int64_t size);
void config_follow_tie(struct planner *planner, bool is_tied);
/* One layer of `count` is dropped if `to` is negative; otherwise it is copied to that place. */
void config_follow_layers(struct planner *planner, const char *stack, int64_t count, int64_t from, int64_t to);
/* Notes the weights that disagree with a size that has changed in config.json since `before`. */
void config_check_sizes(struct planner *planner, const struct model *before);
