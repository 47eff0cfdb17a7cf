/* Some trainers keep all the layers, or all the experts, of a weight in one tensor with an axis for them. */
#include "base/checked.h"
#include "mapping/names.h"
#include "mapping/passes.h"
#include "tensor/derive.h"

/* The name of one of the tensors in a stack, or NULL if this name is no stack's. */
static const char *numbered_name(struct arena *arena, const struct stack *stack, const char *name, int64_t number)
{
    struct binding binding = {0};
    if (name_replace(arena, name, stack->numbered, "", &binding))
        return NULL;
    name_placeholders(stack->numbered, &binding);
    binding.at[0].number = number;
    return name_replace(arena, name, stack->stacked, stack->numbered, &binding);
}

const char *stacks_first_name(struct mapper *mapper, const struct mapping *mapping, const char *name)
{
    vec_each (stack, &mapping->stacks) {
        const char *first =
            scope_holds(&stack->scope, mapper->config) ? numbered_name(&mapper->arena, stack, name, 0) : NULL;
        name = first ? first : name;
    }
    return name;
}

struct place {
    int axis;
    int64_t number;
};

static struct tensor *make_one(void *context, struct arena *arena, const struct entry *like, struct tensor **inputs,
                               struct error *err)
{
    const struct place *place = context;
    struct shape shape = inputs[0]->shape;
    if (place->axis >= shape.ndim || place->number >= shape.dim[place->axis]) {
        error_set(err, EINVAL, "%s has not the shape of its parameter", like->path);
        return NULL;
    }
    shape.ndim--;
    memmove(shape.dim + place->axis, shape.dim + place->axis + 1,
            (size_t)(shape.ndim - place->axis) * sizeof *shape.dim);
    return tensor_reshape(arena, tensor_slice(arena, inputs[0], place->axis, place->number, 1, 1), &shape);
}

static int unstack_param(struct mapper *mapper, const struct stack *stack, struct remake *remake,
                         const struct param *param, struct error *err)
{
    enum { MOST_STACKED = 1 << 16 };
    if (!mapper_wants(mapper, param) || !numbered_name(&mapper->arena, stack, param->fqn, 0))
        return mapper_keep(mapper, remake, param, err);
    int64_t count = param->shape && stack->axis < param->shape->ndim ? param->shape->dim[stack->axis] : 0;
    if (count < 1 || count > MOST_STACKED)
        return fail(err, EINVAL, "%s: %s should be a stack of 1 to %d tensors on axis %d, but has the shape %s",
                    stack->scope.place, param->fqn, MOST_STACKED, stack->axis,
                    param->shape ? shape_text(param->shape).text : "unknown");
    for (int64_t number = 0; number < count; number++) {
        struct recipe recipe = {.fqn = numbered_name(&mapper->arena, stack, param->fqn, number),
                                .sources = &param,
                                .count = 1,
                                .make = make_one,
                                .context = &(struct place){.axis = stack->axis, .number = number}};
        if (remake_add(remake, &recipe, err) < 0)
            return fail_in(err, "%s", stack->scope.place);
    }
    return 0;
}

const struct model *stack_undo(struct mapper *mapper, const struct stack *stack, const struct model *model,
                               struct error *err)
{
    bool has_stack = false;
    model_each_param (param, model)
        has_stack = has_stack || (mapper_wants(mapper, param) && numbered_name(&mapper->arena, stack, param->fqn, 0));
    if (!has_stack || !scope_holds(&stack->scope, mapper->config))
        return model_hold(model);
    struct remake *remake = mapper_remake(mapper, model);
    int rc = 0;
    model_each_param (param, model)
        rc = rc < 0 ? rc : unstack_param(mapper, stack, remake, param, err);
    return mapper_finish(remake, rc);
}

/* The parameters that one stacked name would hold. */
struct pile {
    const char *name;
    const struct param *first; /* the one that comes first in the model */
    size_t count;
    const struct param **members; /* by their numbers; NULL if there is a gap, or if they differ in shape */
    int axis;
};

struct piles {
    VEC(struct pile *) all;
    struct map by_name, by_member;
};

static void find_members(struct arena *arena, const struct stack *stack, const struct model *model, struct pile *pile)
{
    const struct param **members = arena_alloc(arena, pile->count, sizeof *members);
    for (size_t i = 0; i < pile->count; i++) {
        const char *name = numbered_name(arena, stack, pile->name, (int64_t)i);
        members[i] = name ? model_param(model, name) : NULL;
        if (!members[i] || !members[i]->shape || !shape_equal(members[i]->shape, members[0]->shape))
            return;
    }
    pile->members = members[0]->shape->ndim < MAX_AXES && stack->axis <= members[0]->shape->ndim ? members : NULL;
}

static void find_piles(struct mapper *mapper, const struct stack *stack, const struct model *model, struct piles *piles)
{
    struct arena *arena = &mapper->arena;
    model_each_param (param, model) {
        const char *name = name_replace(arena, param->fqn, stack->numbered, stack->stacked, &(struct binding){0});
        if (!name || !mapper_wants(mapper, param))
            continue;
        struct pile *pile = map_get(&piles->by_name, name);
        if (!pile) {
            pile = arena_new(arena, struct pile);
            *pile = (struct pile){.name = name, .first = param, .axis = stack->axis};
            vec_push(&piles->all, pile);
            map_put(&piles->by_name, name, pile);
        }
        pile->count++;
        map_put(&piles->by_member, param->fqn, pile);
    }
    vec_each (pile, &piles->all)
        find_members(arena, stack, model, *pile);
}

static struct tensor *make_stack(void *context, struct arena *arena, const struct entry *like, struct tensor **inputs,
                                 struct error *err)
{
    const struct pile *pile = context;
    struct tensor **layers = arena_alloc(arena, pile->count, sizeof *layers);
    struct shape shape = *pile->first->shape;
    memmove(shape.dim + pile->axis + 1, shape.dim + pile->axis,
            (size_t)(shape.ndim++ - pile->axis) * sizeof *shape.dim);
    shape.dim[pile->axis] = (int64_t)pile->count;
    bool fits = shape_is_sane(&shape);
    shape.dim[pile->axis] = 1;
    for (size_t i = 0; i < pile->count; i++) {
        if (!fits || inputs[i]->dtype != inputs[0]->dtype || !shape_equal(&inputs[i]->shape, pile->first->shape)) {
            error_set(err, EINVAL, "%s cannot be stacked with that of %s, which is %s", like->path,
                      pile->members[i]->fqn, dtype_name(inputs[i]->dtype));
            return NULL;
        }
        layers[i] = tensor_reshape(arena, inputs[i], &shape);
    }
    return tensor_concat(arena, layers, pile->count, pile->axis);
}

/* Leaves their members only to the piles that are to be stacked, and returns whether there are any. */
static bool choose_piles(struct piles *piles, const struct model *like)
{
    bool are_alike = true, has_any = false;
    vec_each (pile, &piles->all)
        are_alike &= (*pile)->members && (*pile)->count == piles->all.at[0]->count;
    vec_each (pile, &piles->all) {
        if (like ? !model_param(like, (*pile)->name) : !are_alike)
            (*pile)->members = NULL;
        has_any |= (*pile)->members != NULL;
    }
    return has_any;
}

static const struct model *stack_piles(struct mapper *mapper, const struct model *model, const struct piles *piles,
                                       struct error *err)
{
    struct remake *remake = mapper_remake(mapper, model);
    int rc = 0;
    model_each_param (param, model) {
        struct pile *pile = map_get(&piles->by_member, param->fqn);
        if (rc == 0 && !(pile && pile->members))
            rc = mapper_keep(mapper, remake, param, err);
        else if (rc == 0 && pile->first == param)
            rc = remake_add(remake,
                            &(struct recipe){.fqn = pile->name,
                                             .sources = pile->members,
                                             .count = pile->count,
                                             .make = make_stack,
                                             .context = pile},
                            err);
    }
    return mapper_finish(remake, rc);
}

const struct model *stack_redo(struct mapper *mapper, const struct stack *stack, const struct model *model,
                               const struct model *like, struct error *err)
{
    struct piles piles = {0};
    if (scope_holds(&stack->scope, mapper->config))
        find_piles(mapper, stack, model, &piles);
    const struct model *stacked =
        choose_piles(&piles, like) ? stack_piles(mapper, model, &piles, err) : model_hold(model);
    vec_free(&piles.all);
    map_free(&piles.by_name);
    map_free(&piles.by_member);
    return stacked;
}

const struct model *arch_stack(const struct model *model, const char *numbered, const char *stacked, struct error *err)
{
    struct mapper mapper = {.options = &(struct arch_options){0}};
    model = stack_redo(&mapper, &(struct stack){.numbered = numbered, .stacked = stacked}, model, NULL, err);
    arena_free(&mapper.arena);
    return model;
}
