/* Finds the parameters that a user has named. */
#include "base/nearest.h"
#include "convert/ties.h"
#include "surgery/planner.h"

const char *param_path(struct planner *planner, const struct param *param)
{
    return param->weight || !param_is_optimized(param) ? path_of_weight(planner->arena, param->fqn)
                                                       : path_of_state(planner->arena, param->fqn, NULL);
}

bool glob_names_weight(struct planner *planner, const char *glob, const struct param *param)
{
    return glob_matches(glob, param->fqn) ||
           glob_matches(glob, param->weight ? param->weight->path : path_of_weight(planner->arena, param->fqn));
}

bool glob_names_folder(struct planner *planner, const char *glob, const struct param *param)
{
    bool names_all = param->state_count > 0 && (param->state_count > 1 || !param_state(param, MASTER));
    for (size_t i = 0; i < param->state_count; i++)
        names_all &= glob_matches(glob, param->states[i]->path);
    const char *folder = path_of_state(planner->arena, param->fqn, NULL);
    return param_is_optimized(param) &&
           (names_all || glob_matches(glob, folder) || glob_matches(glob, arena_format(planner->arena, "%s/", folder)));
}

const struct param *find_param(const struct model *model, const char *name)
{
    const char *in_path = text_after(name, "model/");
    return in_path && model_param_in_path(model, in_path) ? model_param_in_path(model, in_path)
                                                          : model_param(model, name);
}

const struct param *find_implied_owner(struct planner *planner, const char *name)
{
    aliases implied = {0};
    const struct param *owner = NULL;
    implied_aliases(planner->model, planner->arena, &implied);
    vec_each (alias, &implied)
        if (text_is(alias->fqn, name) || text_is(alias->fqn, text_after(name, "model/")))
            owner = alias->owner;
    vec_free(&implied);
    return owner;
}

/* A layer may have an `output.weight` too. */
bool is_head(const char *fqn)
{
    return (is_usual_alias(fqn) || text_is(fqn, "output_layer.weight")) && !strpbrk(fqn, "0123456789");
}

int no_such_name(struct planner *planner, const char *name, struct error *err)
{
    struct nearest nearest = {.word = name};
    entry_list entries = {0};
    model_entries(planner->model, &entries);
    vec_each (entry, &entries)
        nearest_consider(&nearest, strchr(name, '/') ? (*entry)->path : (*entry)->fqn);
    vec_free(&entries);
    if (nearest.best)
        return fail(err, ENOENT, "%s matches nothing; the nearest is %s", name, nearest.best);
    return fail(err, ENOENT, "%s matches nothing; `ckptfs ls` lists the names", name);
}

static const struct param *root_of(const struct model *model, const struct param *param)
{
    bool is_marked = param->weight->tied_to != NONE;
    const struct param *owner =
        is_marked || !(is_usual_alias(param->fqn) && config_unties(model)) ? tie_owner(model, param) : NULL;
    return owner ? owner : param;
}

/* A file that stores a tie once may keep the weight under one name, while the optimizer has the other. */
static bool may_share_weight(const struct param *weighted, const struct param *trained)
{
    return weighted->weight && !param_is_optimized(weighted) && weighted->weight->tied_to == NONE && !trained->weight &&
           !fqn_is_id(trained->fqn) && param_is_optimized(trained) && trained->shape &&
           shape_equal(weighted->shape, trained->shape);
}

void find_tie(struct planner *planner, const struct param *param, param_list *names)
{
    const struct model *model = planner->model;
    const struct param *root = param->weight ? root_of(model, param) : param;
    model_each_param (other, model) {
        bool is_alike = root->weight && other->weight && shape_equal(other->shape, root->shape);
        if (other != root && !(is_alike && root_of(model, other) == root) && !may_share_weight(root, other) &&
            !may_share_weight(other, root))
            continue;
        vec_push(names, other);
        if (param_is_optimized(other) && !param_is_optimized(names->at[0])) {
            names->at[names->count - 1] = names->at[0];
            names->at[0] = other;
        }
    }
}

int check_states_are_named(const struct model *model, struct error *err)
{
    model_each_param (param, model)
        if (fqn_is_id(param->fqn) && param_is_optimized(param))
            return fail(err, EINVAL,
                        "the optimizer has ids that no file names, such as %s, so its states could not follow their "
                        "weights; name them with --names, --names-from or --hf-assets, or --drop optim first",
                        param->fqn);
    return 0;
}

int check_states_are_plain(const struct param *param, struct error *err)
{
    return value_is_set(param_details(param)->nested_states)
               ? fail(err, EINVAL,
                      "the states of %s are no plain tensors; --drop optim/%s first, "
                      "which takes it out of the optimizer",
                      param->fqn, param->fqn)
               : 0;
}
