/* --drop-layer N and --copy-layer N:M. A stack is the layers whose names start alike, as "model.layers" in
 * "model.layers.3.mlp.weight". Megatron keeps a stack's layers in one tensor instead, along its first axis. Flax
 * numbers its modules as in "layers_3", and the name of such a stack ends in the underscore. */
#include <inttypes.h>

#include "base/checked.h"
#include "surgery/planner.h"

static const char *const STACK_NAMES[] = {"*layers", "*layer", "*blocks", "*block", "h", "*.h", NULL};
static const char *const FLAX_STACK_NAMES[] = {"*layers_", "*layer_", "*Layer_", "*blocks_", "*block_",
                                               "*Block_",  "h_",      "*.h_",    NULL};
static const char *const STACKED_NAMES[] = {"decoder.layers", "*.decoder.layers", "encoder.layers", "*.encoder.layers",
                                            NULL};

struct stack {
    const char *name;
    int64_t count;
    bool is_stacked;
    int64_t from, to; /* `to` is negative if the layer is dropped */
};

/* The layer's number if the text starts with one and a dot, or is one; else -1. */
static int64_t leading_number(const char *text)
{
    enum { MOST_DIGITS = 9 };
    size_t digits = text ? strspn(text, "0123456789") : 0;
    return digits && digits <= MOST_DIGITS && (!text[digits] || text[digits] == '.') ? strtol(text, NULL, 10) : -1;
}

/* What stands between a stack's name and a layer's number. */
static const char *separator(const char *stack)
{
    return !*stack || text_has_suffix(stack, "_") ? "" : ".";
}

static const char *within(const struct stack *stack, const char *fqn)
{
    return text_after(text_after(fqn, stack->name), separator(stack->name));
}

static int64_t layer_of(const struct stack *stack, const struct param *param)
{
    return leading_number(within(stack, param->fqn));
}

/* The first part of the name that is numbered, or that Megatron stacks; NULL if there is none. */
static const char *stack_of(struct arena *arena, const char *fqn)
{
    if (leading_number(fqn) >= 0)
        return "";
    for (const char *dot = fqn; (dot = strchr(dot, '.')); dot++) {
        const char *start = arena_strndup(arena, fqn, (size_t)(dot - fqn));
        if (leading_number(dot + 1) >= 0 || text_matches_any(start, STACKED_NAMES))
            return start;
    }
    return NULL;
}

/* Flax numbers every module that has no name, such as Dense_0, so only the usual names are taken for a stack's. */
static const char *flax_stack_of(struct arena *arena, const char *fqn)
{
    for (const char *mark = fqn; (mark = strchr(mark, '_')); mark++) {
        const char *start = arena_strndup(arena, fqn, (size_t)(mark - fqn) + 1);
        if (leading_number(mark + 1) >= 0 && text_matches_any(start, FLAX_STACK_NAMES))
            return start;
    }
    return NULL;
}

/* A stack with a usual name counts before any other list of modules, such as a head's. */
static int choose_stack(struct planner *planner, struct stack *stack, struct error *err)
{
    struct arena scratch = {0};
    const char *found[2][2] = {0};
    model_each_param (param, planner->model) {
        const char *flax = planner->model->from->traits.is_pytree ? flax_stack_of(&scratch, param->fqn) : NULL;
        const char *name = !param->weight ? NULL : flax ? flax : stack_of(&scratch, param->fqn);
        const char **among = found[name && (flax || text_matches_any(name, STACK_NAMES))];
        if (name && !among[1] && !text_is(among[0], name))
            among[among[0] != NULL] = arena_strdup(planner->arena, name);
    }
    arena_free(&scratch);
    const char **best = found[found[1][0] != NULL];
    if (!best[0])
        return fail(err, ENOENT,
                    "no name has a layer's number after a usual word. Name the layer, as in Dense_%" PRId64 ". If the "
                    "layers lie in one tensor, put the start of their names before N, as in blocks.%" PRId64
                    ", which takes the first axis for the layers",
                    stack->from, stack->from);
    if (best[1])
        return fail(err, EINVAL,
                    "the model has several stacks of layers; name one, as in %s%s%" PRId64 " or %s%s%" PRId64, best[0],
                    separator(best[0]), stack->from, best[1], separator(best[1]), stack->from);
    stack->name = best[0];
    return 0;
}

static int measure_stack(const struct model *model, struct stack *stack, struct error *err)
{
    bool has_layer = false;
    model_each_param (param, model) {
        stack->count = max_i64(stack->count, layer_of(stack, param) + 1);
        has_layer |= layer_of(stack, param) == stack->from;
    }
    stack->is_stacked = !stack->count && !text_has_suffix(stack->name, "_");
    model_each_param (param, model) {
        if (!param->shape || !within(stack, param->fqn) || layer_of(stack, param) >= 0)
            continue;
        int64_t length = param->shape->ndim ? param->shape->dim[0] : 0;
        if (!stack->is_stacked && text_matches_any(stack->name, STACKED_NAMES))
            return fail(err, EINVAL, "%s has no layer's number, unlike other names under %s", param->fqn, stack->name);
        if (stack->is_stacked && (!length || (stack->count && length != stack->count)))
            return fail(err, EINVAL,
                        "the tensors under %s have no layer's number, and their first axes differ (%s is %s), so that "
                        "is not the axis of the layers; convert the checkpoint to one with a name for each layer first",
                        stack->name, param->fqn, shape_text(param->shape).text);
        stack->count = stack->is_stacked ? length : stack->count;
        has_layer |= stack->is_stacked && stack->from < length;
    }
    if (!stack->count)
        return fail(err, ENOENT, "no name starts with %s; `ckptfs ls` lists the names", stack->name);
    if (!has_layer || stack->to > stack->count)
        return fail(err, ENOENT, "%s has no %s %" PRId64 "; its layers are numbered from 0 to %" PRId64, stack->name,
                    has_layer ? "place" : "layer", has_layer ? stack->to : stack->from, stack->count - 1);
    return stack->to < 0 && stack->count == 1 ? fail(err, EINVAL, "%s has no other layer", stack->name) : 0;
}

static const char *name_in_layer(struct planner *planner, const struct stack *stack, const struct param *param,
                                 int64_t layer)
{
    const char *number = within(stack, param->fqn);
    return arena_format(planner->arena, "%.*s%" PRId64 "%s", (int)(number - param->fqn), param->fqn, layer,
                        number + strspn(number, "0123456789"));
}

/* A copy goes before all of the layers that move up, or else after all the others. A group of NONE means the model. */
static void place_copy(const struct model *model, const struct stack *stack, int64_t group, json_t *step)
{
    const struct param *before = NULL, *after = NULL;
    model_each_param (param, model) {
        if (layer_of(stack, param) < 0 || (group != NONE && param->group != group))
            continue;
        if (layer_of(stack, param) >= stack->to)
            before = !before || (group != NONE && param->position < before->position) ? param : before;
        else
            after = !after || group == NONE || param->position > after->position ? param : after;
    }
    const char *key = group == NONE ? (before ? "before" : "after") : before ? "stepped_before" : "stepped_after";
    if (before || after)
        json_object_set_new(step, key, json_text((before ? before : after)->fqn));
}

static void edit_named_layers(struct planner *planner, const struct stack *stack)
{
    const struct model *model = planner->model;
    bool drops = stack->to < 0, *dropped = arena_alloc(planner->arena, model->params.count, sizeof *dropped);
    model_each_param (param, model)
        dropped[param->number] = drops && layer_of(stack, param) == stack->from;
    model_each_param (param, model) {
        if (dropped[param->number])
            plan_dropping(planner, param, dropped);
        if (drops || layer_of(stack, param) != stack->from)
            continue;
        const char *fqn = name_in_layer(planner, stack, param, stack->to);
        json_t *step = planner_step(planner, "copy", param->fqn);
        json_object_set_new(step, "to", json_text(fqn));
        place_copy(model, stack, NONE, step);
        if (param->group != NONE)
            place_copy(model, stack, param->group, step);
        planner_report(planner, param_path(planner, param), "copied to %s", fqn);
    }
    model_each_param (param, model) {
        int64_t layer = layer_of(stack, param);
        if (drops ? layer <= stack->from : layer < stack->to)
            continue;
        const char *fqn = name_in_layer(planner, stack, param, drops ? layer - 1 : layer + 1);
        json_object_set_new(planner_step(planner, "rename", param->fqn), "to", json_text(fqn));
        planner_report(planner, param_path(planner, param), "renamed to %s", fqn);
    }
}

static int edit_stacked_entry(struct planner *planner, const struct stack *stack, const struct entry *entry,
                              struct error *err)
{
    int axis;
    if (entry_axis(entry, 0, &axis, err) < 0)
        return -1;
    if (axis < 0)
        return 0;
    int64_t head = stack->to < 0 ? stack->from : stack->to, tail = stack->to < 0 ? head + 1 : head;
    json_t *parts = json_array();
    if (head)
        json_array_append_new(parts, recipe_of_range(0, head));
    if (stack->to >= 0)
        json_array_append_new(parts, recipe_of_range(stack->from, 1));
    if (tail < stack->count)
        json_array_append_new(parts, recipe_of_range(tail, stack->count - tail));
    planner_tensor(planner, entry, json_pack("{s:i,s:o}", "axis", axis, "parts", parts));
    return 0;
}

/* Megatron saves a module's extra state, such as its float8 scales, as one object for each layer. */
static int check_stacked_extras(const struct model *model, const struct stack *stack, struct error *err)
{
    for (size_t i = 0; i < model->extras.count; i++) {
        const struct entry *extra = model_extra_at(model, (int64_t)i);
        struct value held = value_length(extra->value) == 1 ? value_at(extra->value, 0) : extra->value;
        if (within(stack, text_after(extra->path, "extra/")) &&
            (extra->tensor ? shape_count(&extra->tensor->shape) > 0 : value_is_set(held)))
            return fail(err, EINVAL, "%s belongs to one layer, and cannot be renumbered; --drop 'extra/%s.*' first",
                        extra->path, stack->name);
    }
    return 0;
}

static int edit_stacked_layers(struct planner *planner, const struct stack *stack, struct error *err)
{
    model_each_param (param, planner->model) {
        if (!param->shape || !within(stack, param->fqn))
            continue;
        if (check_states_are_plain(param, err) < 0 ||
            (param->weight && edit_stacked_entry(planner, stack, param->weight, err) < 0))
            return -1;
        for (size_t i = 0; i < param->state_count; i++)
            if (edit_stacked_entry(planner, stack, param->states[i], err) < 0)
                return -1;
        planner_report(planner, param_path(planner, param), "%" PRId64 " layers to %" PRId64, stack->count,
                       stack->count + (stack->to < 0 ? -1 : 1));
    }
    return check_stacked_extras(planner->model, stack, err);
}

/* Flax keeps a layer's other variables, such as its batch_stats, in trees of their own, which are under extra/. */
static int check_pytree_extras(struct planner *planner, const struct stack *stack, struct error *err)
{
    const struct model *model = planner->model;
    for (size_t i = 0; model->from->traits.is_pytree && *stack->name && i < model->extras.count; i++) {
        const struct entry *extra = model_extra_at(model, (int64_t)i);
        if (!extra)
            continue;
        char *dotted = arena_strdup(planner->arena, extra->path);
        for (char *slash = dotted; (slash = strchr(slash, '/'));)
            *slash = '.';
        for (const char *dot = dotted; (dot = strchr(dot, '.')); dot++)
            if (leading_number(within(stack, dot + 1)) >=
                (stack->to < 0 ? stack->from : min_i64(stack->from, stack->to)))
                return fail(err, EINVAL, "%s belongs to one layer, and cannot be renumbered; --drop it first",
                            extra->path);
    }
    return 0;
}

/* `layer` is N, or a layer's name, which ends in N. */
static int edit_layers(struct planner *planner, const char *layer, int64_t to, struct error *err)
{
    const char *number = text_last(text_last(layer, '.'), '_');
    struct stack stack = {.from = leading_number(number), .to = to};
    if (stack.from < 0)
        return fail(err, EINVAL, "a layer is given by its number, from 0, or as in decoder.layers.3");
    if (number != layer)
        stack.name = arena_strndup(planner->arena, layer, (size_t)(number - layer) - (number[-1] == '.'));
    if (check_states_are_named(planner->model, err) < 0 || (!stack.name && choose_stack(planner, &stack, err) < 0) ||
        measure_stack(planner->model, &stack, err) < 0 || check_pytree_extras(planner, &stack, err) < 0 ||
        (stack.is_stacked && edit_stacked_layers(planner, &stack, err) < 0))
        return -1;
    if (!stack.is_stacked)
        edit_named_layers(planner, &stack);
    config_follow_layers(planner, stack.name, stack.count, stack.from, stack.to);
    return 0;
}

int plan_drop_layer(struct planner *planner, const char *argument, struct error *err)
{
    return edit_layers(planner, argument, -1, err);
}

int plan_copy_layer(struct planner *planner, const char *argument, struct error *err)
{
    const char *colon = strrchr(argument, ':');
    int64_t to;
    if (!colon || !text_to_count(colon + 1, &to))
        return fail(err, EINVAL, "must be N:M, which puts a copy of layer N in as layer M");
    return edit_layers(planner, arena_strndup(planner->arena, argument, (size_t)(colon - argument)), to, err);
}
