/* Gives ids the names that the user has listed, and checks that they fit. */
#include <inttypes.h>

#include "base/checked.h"
#include "base/nearest.h"
#include "naming/namer.h"

static int compare_ids(const void *a, const void *b)
{
    return compare_i64((*(struct owner *const *)a)->id, (*(struct owner *const *)b)->id);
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

/* Some trainers drop a group that is empty, so those do not count. */
static int check_group_sizes(const struct namer *namer, struct error *err)
{
    const struct naming_options *options = namer->options;
    size_t next = 0;
    vec_each (optimizer, &namer->optimizers) {
        for (size_t g = 0; optimizer->by_id && g < optimizer->groups.count && next < options->group_sizes.count; g++) {
            size_t size = value_length(value_get(optimizer->groups.at[g].options, "params"));
            if (size && size != options->group_sizes.at[next++])
                return fail(err, EINVAL,
                            "%s: has a group of %zu parameters where this optimizer has one of %zu; give a checkpoint "
                            "with the same groups",
                            options->names_file, options->group_sizes.at[next - 1], size);
        }
    }
    return 0;
}

/* The lines count through the ids of each optimizer in turn. */
int name_from_user(struct namer *namer, struct error *err)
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
    int rc = check_group_sizes(namer, err);
    if (owners.count)
        learn_trained_names(namer);
    if (rc == 0 && owners.count && (exact ? lines->count != total : lines->count < total))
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
