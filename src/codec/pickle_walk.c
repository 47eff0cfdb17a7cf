#include "codec/pickle_walk.h"

#include <string.h>

#include "base/limits.h"
#include "codec/pickle_heap.h"
#include "codec/pickle_json.h"

static struct value stand_in_for(void *context, struct value value)
{
    struct pickle_walk *walk = context;
    struct pickle *heap = walk->copier.heap;
    uint8_t mark = walk->marks[value_slot(value)] & (MARK_ON_PATH | MARK_OPENED);
    if (!mark)
        return (struct value){0};
    uint64_t key = value.ref | (mark & MARK_ON_PATH);
    struct value stand_in = {heap, ref_map_get(&walk->stand_ins, key)};
    if (!stand_in.ref) {
        stand_in =
            mark & MARK_ON_PATH
                ? heap_new_stand_in(heap, STAND_IN_CYCLE, "a reference to the container around it")
                : heap_new_stand_in(heap, STAND_IN_OBJECT, value_class(value) ? value_class(value) : "an object");
        ref_map_put(&walk->stand_ins, key, stand_in.ref);
    }
    return stand_in;
}

void pickle_walk_begin(struct pickle_walk *walk, const struct pickle *pickle, const char *name, struct pickle *heap)
{
    *walk = (struct pickle_walk){
        .name = name,
        .marks = xcalloc(pickle_slots(pickle), 1),
        .budget = MAX_EXPANSION + pickle_length(pickle),
        .copier = {.heap = heap, .replace = stand_in_for, .context = walk},
    };
}

void pickle_walk_end(struct pickle_walk *walk)
{
    free(walk->marks);
    copier_free(&walk->copier);
    comparer_free(&walk->comparer);
    ref_map_free(&walk->stand_ins);
}

int pickle_walk_step(struct pickle_walk *walk, uint64_t cost, int depth, struct error *err)
{
    if (depth > MAX_NESTING)
        return fail_file(err, PAST_LIMIT, walk->name, "its values are nested past the limit of %d levels", MAX_NESTING);
    if (cost > walk->budget)
        return fail_file(err, PAST_LIMIT, walk->name, "its shared references expand past the limit of 2 Mi values");
    walk->budget -= cost;
    return 0;
}

struct charge {
    struct pickle_walk *walk;
    struct ref_map shown; /* the objects that are spelt out already */
    int first_depth;
    struct error *err;
};

static int charge_value(struct charge *charge, struct value value, int depth);

/* This visits what value_to_json shows. */
static int charge_parts(struct charge *charge, struct value value, int depth)
{
    if (value_kind(value) == VALUE_OBJECT) {
        if (number_of_value(value).kind || ref_map_get(&charge->shown, value.ref) ||
            depth - charge->first_depth > DEEPEST_SHOWN_OBJECT)
            return 0;
        if (object_is_shown_once(value))
            ref_map_put(&charge->shown, value.ref, true);
        if (charge_value(charge, value_arguments(value), depth + 1) < 0 ||
            charge_value(charge, value_state(value), depth + 1) < 0)
            return -1;
        if (object_flags(value) & OBJECT_ITEMS_ARGUMENT)
            return 0;
    }
    bool is_dict = value_is_dict(value);
    for (size_t i = 0, count = value_length(value); i < count; i++)
        if ((is_dict && charge_value(charge, value_key(value, i), depth + 1) < 0) ||
            charge_value(charge, value_at(value, i), depth + 1) < 0)
            return -1;
    return 0;
}

static int charge_value(struct charge *charge, struct value value, int depth)
{
    enum value_kind kind = value_kind(value);
    if (kind == VALUE_ABSENT)
        return 0;
    if (pickle_walk_step(charge->walk, value_show_cost(value), depth, charge->err) < 0)
        return -1;
    uint8_t *mark = &charge->walk->marks[value_slot(value)];
    if (!kind_has_parts(kind) || *mark & (MARK_ON_PATH | MARK_OPENED))
        return 0;
    *mark |= MARK_ON_PATH;
    int rc = charge_parts(charge, value, depth);
    *mark &= (uint8_t)~MARK_ON_PATH;
    return rc;
}

int pickle_walk_charge(struct pickle_walk *walk, struct value value, int depth, struct error *err)
{
    struct charge charge = {.walk = walk, .first_depth = depth, .err = err};
    int rc = charge_value(&charge, value, depth);
    ref_map_free(&charge.shown);
    return rc;
}

int pickle_walk_copy(struct pickle_walk *walk, struct value value, int depth, struct value *copy, struct error *err)
{
    if (pickle_walk_charge(walk, value, depth, err) < 0)
        return -1;
    if (comparer_equal(&walk->comparer, value, *copy))
        return 0;
    if (walk->copier.heap->used > MAX_PICKLE_MEMORY / sizeof(uint32_t) / 2)
        return fail_file(err, PAST_LIMIT, walk->name, "the values that are not tensors are past the limit of 2 GiB");
    struct value made = copier_copy(&walk->copier, value);
    if (!walk->stand_ins.count || !comparer_equal(&walk->comparer, made, *copy)) /* Stand-ins equal only each other. */
        *copy = made;
    return 0;
}
