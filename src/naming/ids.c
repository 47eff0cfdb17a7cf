/* Names the parameters of optimizers. Integer ids get names from the user, from what was saved with them, or from the
 * model's architecture or order where that leaves no choice. A choice is never made. */
#include <inttypes.h>

#include "base/checked.h"
#include "naming/namer.h"

static void name_by_keys(struct namer *namer, struct optimizer *optimizer)
{
    strings names = {0};
    vec_each (owner, &optimizer->owners)
        vec_push(&names, (*owner)->saved_name);
    adopt_names(namer, optimizer->owners.at, names.at, names.count);
    vec_free(&names);
}

/* The names that were given to an optimizer need not be the model's, but where they are, the shapes must agree. */
static bool adopt_if_fitting(struct namer *namer, struct optimizer *optimizer, const char **names)
{
    bool fits = true;
    adopt_names(namer, optimizer->owners.at, names, optimizer->owners.count);
    vec_each (owner, &optimizer->owners) {
        const struct weight *weight = map_get(&namer->weights_by_fqn, (*owner)->fqn);
        fits &= !weight || !misfit(*owner, weight);
    }
    vec_each (owner, &optimizer->owners)
        (*owner)->former_fqn = fits ? (*owner)->former_fqn : NULL;
    return fits;
}

static bool name_from_groups(struct namer *namer, struct optimizer *optimizer)
{
    strings names = {0};
    struct map seen = {0};
    bool good = optimizer->grouped == optimizer->owners.count;
    vec_each (group, &optimizer->groups) {
        struct value given = value_get(group->options, "param_names");
        good &= value_length(given) == value_length(value_get(group->options, "params"));
        for (size_t i = 0; good && i < value_length(given); i++) {
            const char *name = arena_strdup(&namer->saved->arena, value_string(value_at(given, i)));
            good = name && !map_get(&seen, name);
            if (good) {
                vec_push(&names, name);
                map_put(&seen, name, name);
            }
        }
    }
    good = good && names.count == optimizer->owners.count && adopt_if_fitting(namer, optimizer, names.at);
    vec_free(&names);
    map_free(&seen);
    return good;
}

/* To step in the backward pass, each parameter has an optimizer of its own, which is saved under its name. */
static bool name_from_key(struct namer *namer, struct optimizer *optimizer)
{
    static const char *const like_parameters[] = {"*.weight", "*.bias", "*.scale", NULL};
    const char *key = optimizer->item->name;
    bool is_weight = map_get(&namer->weights_by_saved_name, key) || map_get(&namer->weights_by_fqn, key);
    return optimizer->owners.count == 1 && optimizer->item->parent &&
           (is_weight || text_matches_any(key, like_parameters)) && adopt_if_fitting(namer, optimizer, &key);
}

/* A pickled optimizer holds its parameters, and they share their storages with the weights in the same file. */
static bool name_from_storages(struct namer *namer, struct optimizer *optimizer)
{
    vec_each (owner, &optimizer->owners) {
        const char *identity = (*owner)->parameter ? storage_identity(&namer->saved->arena, (*owner)->parameter) : NULL;
        (*owner)->fqn = identity ? map_get(&namer->weights_by_storage, identity) : NULL;
        if (!(*owner)->fqn)
            return false;
    }
    return true;
}

/* Gives each owner its "#<id>", which also opens once it has a name. Returns the first id for the next optimizer. */
static int64_t number_owners(struct namer *namer, struct optimizer *optimizer, int64_t first)
{
    int64_t next = first;
    optimizer->first_id = first;
    vec_each (owner, &optimizer->owners) {
        int64_t id = (first + (*owner)->id) % 1000000000000000000;
        (*owner)->numbered = arena_format(&namer->saved->arena, "#%" PRId64, id);
        next = max_i64(next, id + 1);
    }
    return next;
}

static void leave_unnamed(struct namer *namer, struct optimizer *optimizer)
{
    vec_each (owner, &optimizer->owners)
        (*owner)->fqn = (*owner)->numbered;
    if (namer->why_unnamed)
        problems_add(namer->saved->problems, PROBLEM_NOTE, "the optimizer's ids have no names: %s", namer->why_unnamed);
    if (optimizer->first_id)
        problems_add(namer->saved->problems, PROBLEM_NOTE,
                     "%s%sanother optimizer is saved too, so its ids count on from #%" PRId64 "; --optim-key picks one",
                     optimizer->part->label, *optimizer->part->label ? ": " : "", optimizer->first_id);
    problems_add(
        namer->saved->problems, PROBLEM_NOTE,
        "the optimizer's parameters are saved under integer ids that the files do not name, so they are "
        "optim/#<id>; pass --names FILE with one parameter name a line, in the order of the optimizer's groups, or "
        "--names-from CKPT");
}

static enum named_by infer_names(struct namer *namer)
{
    if (namer->options->no_infer || !namer->weights.count || namer->lost_model)
        return NAMED_NONE;
    return name_from_architecture(namer) ? NAMED_ARCHITECTURE : name_from_order(namer) ? NAMED_ORDER : NAMED_NONE;
}

static void name_from_files(struct namer *namer)
{
    int64_t next_id = 0;
    bool any_unnamed = false;
    vec_each (optimizer, &namer->optimizers) {
        if (!optimizer->by_id || name_from_groups(namer, optimizer))
            continue;
        next_id = number_owners(namer, optimizer, next_id);
        if (!name_from_storages(namer, optimizer) && !name_from_key(namer, optimizer))
            optimizer->named_by = NAMED_NONE;
        any_unnamed |= optimizer->named_by == NAMED_NONE;
    }
    enum named_by inferred = any_unnamed ? infer_names(namer) : NAMED_NONE;
    each_unnamed (optimizer, namer) {
        optimizer->named_by = inferred;
        if (inferred == NAMED_NONE)
            leave_unnamed(namer, optimizer);
    }
}

int name_owners(struct namer *namer, struct error *err)
{
    vec_each (optimizer, &namer->optimizers)
        if (!optimizer->by_id)
            name_by_keys(namer, optimizer);
    if (namer->options->names_file)
        return name_from_user(namer, err);
    name_from_files(namer);
    return 0;
}
