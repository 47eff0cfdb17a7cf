/* Names the parameters of optimizers. Integer ids get names from the groups, from the user, or from the model's
 * order where that leaves no choice. A choice is never made. */
#include <inttypes.h>

#include "base/checked.h"
#include "base/nearest.h"
#include "format/claims.h"
#include "model/states.h"
#include "naming/namer.h"

/* NULL if every state could be this weight's. */
static const struct saved_state *misfit(const struct owner *owner, const struct weight *weight)
{
    const struct tensor *parameter = weight->item->tensor;
    vec_each (state, &owner->states) {
        const struct tensor *tensor = state->item->tensor;
        if (parameter && tensor && state_is_known(state->name) &&
            state_form_of(state->name, &tensor->shape, &parameter->shape) == FORM_UNKNOWN)
            return state;
    }
    return NULL;
}

static int compare_ids(const void *a, const void *b)
{
    return compare_i64((*(struct owner *const *)a)->id, (*(struct owner *const *)b)->id);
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
    good &= names.count == optimizer->owners.count;
    if (good)
        adopt_names(namer, optimizer->owners.at, names.at, names.count);
    vec_each (owner, &optimizer->owners) { /* names given to the optimizer need not be the model's */
        const struct weight *weight = good ? map_get(&namer->weights_by_fqn, (*owner)->fqn) : NULL;
        good &= !weight || !misfit(*owner, weight);
    }
    vec_free(&names);
    map_free(&seen);
    return good;
}

static int check_user_name(struct namer *namer, const struct owner *owner, size_t line, struct error *err)
{
    const char *file = namer->options->names_file;
    const struct weight *weight = map_get(&namer->weights_by_fqn, owner->fqn);
    const struct saved_state *state = weight ? misfit(owner, weight) : NULL;
    if (state)
        return fail(err, EINVAL,
                    "%s: name %zu is %s, of shape %s, but the %s of id %" PRId64
                    " has shape %s; list the names in the optimizer's order",
                    file, line, owner->fqn, shape_text(&weight->item->tensor->shape).text, state->name, owner->id,
                    shape_text(&state->item->tensor->shape).text);
    if (weight || !namer->weights.count || namer->lost_model)
        return 0;
    struct nearest nearest = {owner->fqn};
    vec_each (other, &namer->weights)
        nearest_consider(&nearest, other->fqn);
    return fail(err, EINVAL, "%s: name %zu is '%s', which is not in the model%s%s", file, line, owner->fqn,
                nearest.best ? "; the nearest is " : "; give one parameter's name on each line",
                nearest.best ? nearest.best : "");
}

/* The lines count through the ids of each optimizer in turn. */
static int name_from_user(struct namer *namer, struct error *err)
{
    const strings *lines = &namer->options->names;
    const char *file = namer->options->names_file;
    VEC(struct owner *) owners = {0};
    VEC(size_t) places = {0};
    strings names = {0};
    size_t total = 0;
    bool exact = true;
    vec_each (optimizer, &namer->optimizers) {
        if (!optimizer->by_id)
            continue;
        bool listed = optimizer->grouped == optimizer->owners.count; /* else only the ids with state are known */
        size_t first = owners.count;
        vec_each (owner, &optimizer->owners)
            vec_push(&owners, *owner);
        if (owners.count > first)
            qsort(owners.at + first, owners.count - first, sizeof *owners.at, compare_ids);
        for (size_t i = first; i < owners.count; i++)
            vec_push(&places, total + (listed ? i - first : (size_t)min_i64(owners.at[i]->id, INT32_MAX)));
        total = places.count ? places.at[places.count - 1] + 1 : 0;
        exact &= listed;
        optimizer->named_by = NAMED_USER;
    }
    int rc = 0;
    if (owners.count && (exact ? lines->count != total : lines->count < total))
        rc = fail(err, EINVAL,
                  "%s: has %zu names, but the optimizer has %zu parameters; give one name a line, in id order", file,
                  lines->count, total);
    for (size_t i = 0; rc == 0 && i < places.count; i++)
        vec_push(&names, lines->at[places.at[i]]);
    if (rc == 0)
        adopt_names(namer, owners.at, names.at, names.count);
    struct map seen = {0};
    for (size_t i = 0; rc == 0 && i < names.count; i++) {
        const char *fqn = owners.at[i]->fqn;
        rc = map_get(&seen, fqn) ? fail(err, EINVAL, "%s: names %s twice", file, fqn)
                                 : check_user_name(namer, owners.at[i], places.at[i] + 1, err);
        map_put(&seen, fqn, fqn);
    }
    map_free(&seen);
    vec_free(&owners);
    vec_free(&places);
    vec_free(&names);
    return rc;
}

static bool could_own(const struct namer *namer, const struct optimizer *optimizer, const struct owner *owner,
                      const struct weight *weight)
{
    const struct tensor *tensor = weight->item->tensor;
    if (!tensor || weight->tied_to || name_is_rank_local(weight->fqn) || !dtype_is_float(dtype_part(tensor->dtype)) ||
        misfit(owner, weight))
        return false;
    vec_each (state, &owner->states) /* in rank files, a sharded state has a sharded parameter */
        if (optimizer->part->from_ranks && namer->model_part->from_ranks && state_is_known(state->name) &&
            state->item->sharded != weight->item->sharded)
            return false;
    return true;
}

static bool holds_rival(const struct namer *namer, const struct optimizer *optimizer, const struct item *item,
                        const struct map *shapes)
{
    if (item == namer->model || item == optimizer->item || is_copy_of_model(item))
        return false;
    item_each (child, item)
        if (holds_rival(namer, optimizer, child, shapes))
            return true;
    return item->tensor && dtype_is_float(dtype_part(item->tensor->dtype)) &&
           map_get(shapes, shape_text(&item->tensor->shape).text);
}

/* Whether something saved outside the model, such as a head or a second net, has the shape of a matched weight. */
static bool has_rival(struct namer *namer, const struct optimizer *optimizer)
{
    static const char *const same_model[] = {"model", "pytorch_model", "pytorch_model_fsdp", NULL};
    struct map shapes = {0};
    bool found = false;
    vec_each (owner, &optimizer->owners) {
        const struct weight *weight = map_get(&namer->weights_by_fqn, (*owner)->fqn);
        map_put(&shapes, arena_strdup(&namer->saved->arena, shape_text(&weight->item->tensor->shape).text), weight);
    }
    vec_each (each, &namer->saved->parts) {
        const struct part *part = *each;
        if (part == namer->model_part || (part->role == PART_MAIN && !text_matches_any(part->label, same_model)))
            found = found || holds_rival(namer, optimizer, part->root, &shapes);
    }
    map_free(&shapes);
    return found;
}

/* The ids are a subsequence of the weights. If the earliest way to match them is also the latest, it is the only one.
 */
static bool name_from_order(struct namer *namer, struct optimizer *optimizer)
{
    size_t count = optimizer->owners.count, matched = 0, evidence = 0;
    if (namer->options->no_infer || !namer->model || !namer->model_part->ordered || namer->lost_model ||
        namer->optimizers.count > 1 || optimizer->groups.count != 1 || optimizer->grouped != count)
        return false;
    struct owner **owners = optimizer->owners.at;
    vec_each (weight, &namer->weights)
        if (matched < count && could_own(namer, optimizer, owners[matched], weight))
            owners[matched++]->fqn = weight->fqn;
    if (matched < count)
        return false;
    for (size_t w = namer->weights.count; w-- > 0 && matched > 0;) {
        if (!could_own(namer, optimizer, owners[matched - 1], &namer->weights.at[w]))
            continue;
        if (owners[--matched]->fqn != namer->weights.at[w].fqn)
            return false;
        evidence += owners[matched]->states.count == 0;
        vec_each (state, &owners[matched]->states)
            evidence += state_is_known(state->name) ||
                        (state->item->tensor &&
                         shape_equal(&state->item->tensor->shape, &namer->weights.at[w].item->tensor->shape));
    }
    /* With states of unknown meaning alone, no shape has had a say. */
    return evidence > 0 && !has_rival(namer, optimizer);
}

static void name_by_keys(struct namer *namer, struct optimizer *optimizer)
{
    strings names = {0};
    vec_each (owner, &optimizer->owners)
        vec_push(&names, (*owner)->saved_name);
    adopt_names(namer, optimizer->owners.at, names.at, names.count);
    vec_free(&names);
}

/* Returns the first id that the next optimizer may use. */
static int64_t leave_unnamed(struct namer *namer, struct optimizer *optimizer, int64_t first)
{
    int64_t next = first;
    optimizer->named_by = NAMED_NONE;
    vec_each (owner, &optimizer->owners) {
        int64_t id = (first + (*owner)->id) % 1000000000000000000;
        (*owner)->fqn = arena_format(&namer->saved->arena, "#%" PRId64, id);
        next = max_i64(next, id + 1);
    }
    if (first)
        problems_add(namer->saved->problems, PROBLEM_NOTE,
                     "%s%sanother optimizer is saved too, so its ids count on from #%" PRId64 "; --optim-key picks one",
                     optimizer->part->label, *optimizer->part->label ? ": " : "", first);
    problems_add(
        namer->saved->problems, PROBLEM_NOTE,
        "the optimizer's parameters are saved under integer ids that the files do not name, so they are "
        "optim/#<id>; pass --names FILE with one parameter name a line, in the order of the optimizer's groups");
    return next;
}

int name_owners(struct namer *namer, struct error *err)
{
    int64_t next_id = 0;
    vec_each (optimizer, &namer->optimizers) {
        if (!optimizer->by_id)
            name_by_keys(namer, optimizer);
        else if (namer->options->names_file || name_from_groups(namer, optimizer))
            continue;
        else if (name_from_order(namer, optimizer))
            optimizer->named_by = NAMED_ORDER;
        else
            next_id = leave_unnamed(namer, optimizer, next_id);
    }
    return namer->options->names_file ? name_from_user(namer, err) : 0;
}
