/* Finds the weights and optax's states among the leaves. Orbax records no classes, so this goes by the customs of Flax:
 * the weights are below `params` or `model`, and each field of a state below `opt_state` is a tree like theirs. */
#include "base/checked.h"
#include "format/orbax/orbax.h"

static const char OPT_STATE[] = "opt_state", PARAMS[] = "params", MODEL[] = "model";

struct state {
    const struct item *leaf;
    const char *fqn, *field, *long_field;
};

struct sorter {
    struct saved *saved;
    struct part *part;
    const struct item *weights; /* the tree of the weights */
    bool is_doubled;            /* That is params/params, as in MaxText. */
    struct map fqns;            /* by the leaves of the weights */
    VEC(struct state) states;
    struct map first_with_field; /* It gives the sorter itself where a parameter has several. */
};

/* Flax NNX wraps each array in a variable, whose only key is `value`. */
static void unwrap_variables(struct item *item)
{
    const struct item *only = item->first == item->last ? item->first : NULL;
    if (item->parent && only && !only->first && text_is(only->name, "value")) {
        *item = (struct item){.name = item->name,
                              .parent = item->parent,
                              .next = item->next,
                              .key = only->key,
                              .tensor = only->tensor,
                              .value = only->value,
                              .not_dense = only->not_dense,
                              .lost = only->lost};
    }
    item_each (child, item)
        unwrap_variables(child);
}

struct candidate {
    const struct item *item;
    int rank;
};

/* The shallowest counts, and of those the first that has an optimizer beside it. */
static void find_tree(const struct saved *saved, const struct item *item, const char *name, int depth,
                      struct candidate *best)
{
    item_each (child, item) {
        int rank = 2 * depth + !saved_find(saved, item, OPT_STATE);
        if (child->first && text_is(child->name, name) && (!best->item || rank < best->rank))
            *best = (struct candidate){.item = child, .rank = rank};
        if (!text_is(child->name, OPT_STATE))
            find_tree(saved, child, name, depth + 1, best);
    }
}

static void choose_weights(struct sorter *sorter, const struct item *top)
{
    struct candidate best = {0};
    find_tree(sorter->saved, top, PARAMS, 0, &best);
    if (!best.item)
        find_tree(sorter->saved, top, MODEL, 0, &best);
    const struct item *tree = best.item ? best.item : top;
    sorter->is_doubled =
        tree->first && tree->first == tree->last && tree->first->first && text_is(tree->first->name, PARAMS);
    sorter->weights = sorter->is_doubled ? tree->first : tree;
}

static const char *dotted(struct saved *saved, const struct item *item, const struct item *top)
{
    struct buffer name = {0};
    item_dotted(item, top, &name);
    const char *kept = arena_strdup(&saved->arena, buffer_text(&name));
    buffer_free(&name);
    return kept;
}

/* The item of the part that stands where this one was saved. */
static struct item *mirror(struct sorter *sorter, const struct item *item)
{
    return item->parent ? saved_child(sorter->saved, mirror(sorter, item->parent), item->name) : sorter->part->root;
}

/* The bytes of a dtype that only JAX has would pass for its values, so they get a name of their own. */
static void add_leaf(struct sorter *sorter, struct item *parent, const char *name, const struct item *leaf)
{
    struct item *item = saved_new_child(sorter->saved, parent, name);
    if (leaf->not_dense) {
        saved_note_not_dense(sorter->saved, item, leaf->not_dense);
        item = saved_child(sorter->saved, item, "codes");
    }
    item->key = leaf->key ? leaf->key : dotted(sorter->saved, leaf, NULL);
    item->tensor = leaf->tensor;
    item->value = leaf->value;
    item->lost = leaf->lost;
}

static bool is_array(const struct item *item)
{
    return item->tensor || item->lost;
}

static void add_weights(struct sorter *sorter, const struct item *item)
{
    if (is_array(item) && item != sorter->weights) {
        const char *fqn = dotted(sorter->saved, item, sorter->weights);
        map_put_in(&sorter->fqns, item, "", fqn);
        add_leaf(sorter, mirror(sorter, sorter->weights), fqn, item);
    }
    item_each (child, item)
        if (!text_is(child->name, OPT_STATE))
            add_weights(sorter, child);
}

/* Goes through the ends of the leaf's path, longest first, for one that is a weight's. */
static bool add_state(struct sorter *sorter, const struct item *leaf, const struct item *opt_state)
{
    const struct item *path[2 * MAX_NESTING];
    size_t first = COUNT_OF(path);
    int64_t number;
    for (const struct item *step = leaf; step != opt_state && first > 0; step = step->parent)
        path[--first] = step;
    for (size_t start = first + 1; start < COUNT_OF(path); start++) {
        const struct item *weight = sorter->weights, *field = path[start - 1];
        for (size_t i = start; weight && i < COUNT_OF(path); i++)
            weight = saved_find(sorter->saved, weight, path[i]->name);
        const char *fqn = weight ? map_get_in(&sorter->fqns, weight, "") : NULL;
        if (!fqn)
            continue;
        if (sorter->is_doubled && text_is(field->name, PARAMS))
            field = field->parent;
        if (field == opt_state || text_to_count(field->name, &number))
            return false;
        vec_push(&sorter->states, (struct state){.leaf = leaf,
                                                 .fqn = fqn,
                                                 .field = field->name,
                                                 .long_field = dotted(sorter->saved, field, opt_state)});
        return true;
    }
    return false;
}

/* Of two networks, each with its own optimizer, the second may have layers of the same names. */
static bool steps_other_weights(const struct sorter *sorter, const struct item *opt_state)
{
    const struct item *ours = sorter->is_doubled ? sorter->weights->parent : sorter->weights,
                      *own = saved_find(sorter->saved, opt_state->parent, PARAMS);
    /* NNX's older optimizers hold the model once more, so this name tells only if ours has its own optimizer. */
    if (!own && ours->parent && saved_find(sorter->saved, ours->parent, OPT_STATE))
        own = saved_find(sorter->saved, opt_state->parent, MODEL);
    return own && own->first && own != ours && own != sorter->weights;
}

/* `opt_state` is the outermost one around the item, or NULL. */
static void sort_leaves(struct sorter *sorter, const struct item *item, const struct item *opt_state)
{
    item_each (child, item)
        sort_leaves(sorter, child, !opt_state && text_is(child->name, OPT_STATE) ? child : opt_state);
    if (!item->parent || map_get_in(&sorter->fqns, item, "") || !(is_array(item) || item->value.ref))
        return;
    if (!is_array(item) || !opt_state || steps_other_weights(sorter, opt_state) || !add_state(sorter, item, opt_state))
        add_leaf(sorter, mirror(sorter, item->parent), item->name, item);
}

/* Two transformations of a chain may have fields of the same name. */
static struct item *add_optimizer(struct sorter *sorter)
{
    struct saved *saved = sorter->saved;
    struct item *optimizer = saved_new_child(saved, sorter->part->root, "optimizer"),
                *table = saved_child(saved, optimizer, "state");
    vec_each (state, &sorter->states) {
        bool is_taken = map_get_in(&sorter->first_with_field, state->fqn, state->field);
        map_put_in(&sorter->first_with_field, state->fqn, state->field, is_taken ? (void *)sorter : state);
    }
    vec_each (state, &sorter->states) {
        bool is_alone = map_get_in(&sorter->first_with_field, state->fqn, state->field) == state;
        add_leaf(sorter, saved_child(saved, table, state->fqn), is_alone ? state->field : state->long_field,
                 state->leaf);
    }
    return optimizer;
}

void orbax_name_leaves(struct saved *saved, const struct unit *unit, struct item *top)
{
    struct sorter sorter = {.saved = saved, .part = saved_add_part(saved, unit->label, unit->role)};
    unwrap_variables(top);
    choose_weights(&sorter, top);
    if (unit->role == PART_MAIN)
        add_weights(&sorter, sorter.weights);
    sort_leaves(&sorter, top, NULL);
    struct item *optimizer = sorter.states.count ? add_optimizer(&sorter) : NULL;
    if (sorter.fqns.count && !saved->model_part) {
        saved->model_part = sorter.part;
        saved->model = mirror(&sorter, sorter.weights);
        saved->optimizer = optimizer;
    }
    map_free(&sorter.fqns);
    map_free(&sorter.first_with_field);
    vec_free(&sorter.states);
}
