#include "tree/glob_set.h"

#include "base/nearest.h"
#include "export/form.h"
#include "format/claims.h"
#include "model/priming.h"
#include "tensor/cast.h"

void glob_set_add(struct glob_set *globs, const char *glob)
{
    size_t length = strlen(glob);
    enum form form = form_of_name(glob);
    while (length > 1 && glob[length - 1] == '/')
        length--;
    vec_push(&globs->typed, glob);
    vec_push(&globs->all, glob);
    vec_push(&globs->all, arena_format(&globs->arena, "%.*s/*", (int)length, glob));
    if (form < FORM_COUNT)
        vec_push(&globs->all, arena_strndup(&globs->arena, glob, strlen(glob) - strlen(form_suffix(form))));
}

void glob_set_free(struct glob_set *globs)
{
    vec_free(&globs->typed);
    vec_free(&globs->all);
    arena_free(&globs->arena);
}

bool glob_set_has(const struct glob_set *globs, const char *path)
{
    return !globs->all.count || globs_match(&globs->all, path);
}

static int check_glob(const char *glob, const entry_list *entries, struct error *err)
{
    struct glob_set alone = {0};
    struct nearest nearest = {.word = glob};
    bool matches = false;
    glob_set_add(&alone, glob);
    for (size_t i = 0; !matches && i < entries->count; i++)
        matches = glob_set_has(&alone, entries->at[i]->path);
    glob_set_free(&alone);
    if (matches)
        return 0;
    vec_each (entry, entries)
        nearest_consider(&nearest, (*entry)->path);
    if (nearest.best)
        return fail(err, ENOENT, "%s: matches no path; the nearest is %s", glob, nearest.best);
    return fail(
        err, ENOENT,
        "%s: matches no path; a glob is matched against whole paths, such as model/<fqn>, which `ckptfs ls` lists",
        glob);
}

int glob_set_check(const struct glob_set *globs, const struct model *a, const struct model *b, struct error *err)
{
    entry_list entries = {0};
    int rc = 0;
    if (globs->typed.count)
        model_entries(a, &entries);
    if (globs->typed.count && b)
        model_entries(b, &entries);
    for (size_t i = 0; rc == 0 && i < globs->typed.count; i++)
        if (!b || !text_after(globs->typed.at[i], "param_groups"))
            rc = check_glob(globs->typed.at[i], &entries, err);
    vec_free(&entries);
    return rc;
}

void select_tensors(const struct glob_set *globs, const struct model *model, entry_list *list)
{
    entry_list entries = {0};
    model_entries(model, &entries);
    vec_each (entry, &entries)
        if (entry_is_present(*entry) && glob_set_has(globs, (*entry)->path))
            vec_push(list, *entry);
    entries_sort(list);
    vec_free(&entries);
}

static bool could_be_trained(const struct entry *weight)
{
    return weight && weight->tied_to == NONE && !name_is_rank_local(weight->fqn) &&
           cast_is_target(dtype_part(weight->tensor->dtype));
}

/* A glob may name a parameter by its weight, its folder, or one of its missing states. */
static bool selects_param(struct glob_set *globs, const struct param *param)
{
    struct arena *arena = &globs->arena;
    const char *folder = path_of_state(arena, param->fqn, NULL);
    if (glob_set_has(globs, folder) || glob_set_has(globs, arena_format(arena, "%s/", folder)) ||
        glob_set_has(globs, path_of_weight(arena, param->fqn)))
        return true;
    for (size_t i = 0; i < param->missing_count; i++)
        if (glob_set_has(globs, param->states[param->state_count + i]->path))
            return true;
    return false;
}

static bool names_exactly(struct glob_set *globs, const struct param *param)
{
    vec_each (glob, &globs->all)
        if (text_is(*glob, param->weight->path) || text_is(*glob, path_of_state(&globs->arena, param->fqn, NULL)))
            return true;
    return false;
}

int select_for_priming(struct glob_set *globs, const struct model *model, bool all, strings *fqns, struct error *err)
{
    bool has_globs = globs->typed.count > 0, lacks_any = false;
    param_list optimized = {0};
    model_optimized(model, &optimized);
    vec_each (param, &optimized) {
        lacks_any |= (*param)->missing_count > 0;
        if (selects_param(globs, *param) && (has_globs || all || !param_may_be_stateless(model, *param)))
            vec_push(fqns, (*param)->fqn);
    }
    vec_free(&optimized);
    /* Where groups say what is trained, a weight outside them is primed only if it is asked for by its very name. */
    bool takes_any = !model->saved->groups.count && (has_globs || all);
    model_each_param (param, model)
        if (!param_is_optimized(param) && could_be_trained(param->weight) &&
            (names_exactly(globs, param) || (takes_any && selects_param(globs, param))) &&
            (has_globs || model->chosen || !param_may_be_stateless(model, param)))
            vec_push(fqns, param->fqn);
    if (!has_globs && !all && !model->groups.count && !lacks_any)
        return fail(err, EINVAL,
                    "the checkpoint has no groups, and its buffers and ties are not marked; say which parameters are "
                    "trained with GLOBs, or pass --all");
    if (has_globs && !fqns->count)
        return fail(err, ENOENT, "%s: matches no parameter; give paths such as 'model/layers.*' or optim/<fqn>",
                    globs->typed.at[0]);
    return 0;
}
