/* The steps of a surgery. They come from a file, so each is checked against the model. */
#include "base/checked.h"
#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "model/groups.h"
#include "model/surgeon.h"
#include "tensor/derive.h"

static int misfit(struct error *err)
{
    return fail(err, EINVAL, "does not fit the checkpoint");
}

/* Negative unless the member is a count. */
static int64_t count_at(const json_t *object, const char *key)
{
    const json_t *member = json_object_get(object, key);
    return json_is_integer(member) ? json_integer_value(member) : -1;
}

/* Tensors. */

static struct tensor *value_of(const struct surgeon *surgeon, const json_t *recipe)
{
    int64_t index = count_at(recipe, "value");
    return index >= 0 && (size_t)index < surgeon->surgery->values.count ? surgeon->surgery->values.at[index] : NULL;
}

static struct tensor *constant_of(struct surgeon *surgeon, const char *hex, enum dtype dtype, const struct shape *shape)
{
    uint8_t element[MAX_ELEMENT_BYTES];
    if (strlen(hex) != 2 * dtype_size(dtype) || hex[strspn(hex, "0123456789abcdef")])
        return NULL;
    for (size_t i = 0; i < dtype_size(dtype); i++)
        element[i] = (uint8_t)strtoul((char[]){hex[2 * i], hex[2 * i + 1], '\0'}, NULL, 16);
    return tensor_constant(surgeon->arena, dtype, shape, element);
}

static void release_tensor(void *tensor)
{
    tensor_release(tensor);
}

/* A stride of zero repeats one stored row, however many are wanted. */
static struct tensor *repeated(struct arena *arena, const struct tensor *row, int axis, const struct shape *shape)
{
    struct shape single = *shape;
    single.dim[axis] = 1;
    if (!row || !shape_equal(&row->shape, &single) || row->pieces.count != 1 ||
        row->pieces.at->source.kind != SOURCE_WINDOW || row->pieces.at->source.strides)
        return NULL;
    struct source source = row->pieces.at->source;
    int64_t *strides = arena_alloc(arena, (size_t)shape->ndim, sizeof *strides);
    contiguous_strides(single.dim, single.ndim, strides);
    strides[axis] = 0;
    source.strides = strides;
    struct tensor *tensor = arena_new(arena, struct tensor);
    struct box box = box_whole(shape);
    tensor_init(tensor, row->dtype, shape);
    arena_defer(arena, release_tensor, tensor);
    tensor_add_piece(tensor, arena, &box, source, 0);
    return tensor;
}

static struct tensor *make_part(struct surgeon *surgeon, const json_t *part, struct tensor *old, int axis)
{
    struct shape shape = old->shape;
    int64_t start = count_at(part, "start"), count = shape.dim[axis] = count_at(part, "count");
    if (count < 0 || !shape_is_sane(&shape))
        return NULL;
    if (start >= 0)
        return range_fits((uint64_t)start, (uint64_t)count, (uint64_t)old->shape.dim[axis])
                   ? tensor_slice(surgeon->arena, old, axis, start, count, 1)
                   : NULL;
    if (json_get_text(part, "fill"))
        return constant_of(surgeon, json_get_text(part, "fill"), old->dtype, &shape);
    return repeated(surgeon->arena, value_of(surgeon, part), axis, &shape);
}

/* `old` may be NULL. Gives NULL if the recipe does not fit it. */
static struct tensor *make_tensor(struct surgeon *surgeon, const json_t *recipe, struct tensor *old)
{
    const json_t *parts = json_object_get(recipe, "parts");
    int64_t axis = count_at(recipe, "axis");
    enum dtype dtype;
    struct shape shape;
    if (old && json_get_text(recipe, "fill"))
        return constant_of(surgeon, json_get_text(recipe, "fill"), old->dtype, &old->shape);
    if (json_get_text(recipe, "fill"))
        return surgery_read_type(recipe, &dtype, &shape)
                   ? constant_of(surgeon, json_get_text(recipe, "fill"), dtype, &shape)
                   : NULL;
    if (!old || !json_array_size(parts) || axis < 0 || axis >= old->shape.ndim)
        return value_of(surgeon, recipe);
    struct tensor **inputs = arena_alloc(&surgeon->scratch, json_array_size(parts), sizeof *inputs);
    shape = old->shape;
    shape.dim[axis] = 0;
    for (size_t i = 0; i < json_array_size(parts); i++) {
        inputs[i] = make_part(surgeon, json_array_get(parts, i), old, (int)axis);
        if (!inputs[i] || inputs[i]->dtype != old->dtype ||
            !checked_add(shape.dim[axis], inputs[i]->shape.dim[axis], &shape.dim[axis]))
            return NULL;
    }
    return shape_is_sane(&shape) ? tensor_concat(surgeon->arena, inputs, json_array_size(parts), (int)axis) : NULL;
}

static void mark(const struct surgeon *surgeon, const struct entry *copy)
{
    struct entry *entry = (struct entry *)copy;
    entry->origin = ORIGIN_EDITED;
    entry->changed_ns = surgeon->changed_ns;
}

/* What was saved is cut as what is shown, so that a master can still be compared with its weight. */
static int change_tensor(struct surgeon *surgeon, const json_t *recipe, const struct entry *copy, struct error *err)
{
    struct entry *entry = (struct entry *)copy;
    struct tensor *tensor = make_tensor(surgeon, recipe, entry->tensor), *stored = NULL;
    if (!tensor)
        return misfit(err);
    if (entry->stored && entry->stored != entry->tensor)
        stored = make_tensor(surgeon, recipe, entry->stored);
    if (entry->stored || !entry->tensor)
        entry->stored = stored ? stored : tensor;
    entry->tensor = tensor;
    entry->value = (struct value){0};
    entry->shards = (int32_t)max_i64(entry->shards, 1);
    mark(surgeon, entry);
    return 0;
}

/* Parameters. */

static struct entry *copy_entry(struct surgeon *surgeon, const struct entry *entry)
{
    return entry ? arena_copy(&surgeon->scratch, entry, sizeof *entry) : NULL;
}

static int64_t turn_of(const struct param *param)
{
    return 2 * min_i64(param->position, INT64_MAX / 4);
}

struct new_param *surgeon_add_param(struct surgeon *surgeon, const struct param *source)
{
    struct new_param *made = arena_new(&surgeon->scratch, struct new_param);
    struct param *param = &made->param;
    int64_t number = (int64_t)surgeon->params.count;
    *made = (struct new_param){.param = source ? *source : (struct param){.group = NONE, .position = NONE},
                               .source = source,
                               .tie = number,
                               .place = 2 * number,
                               .sequence = number};
    made->turn = turn_of(param);
    param->is_listed = param->group != NONE;
    param->missing_count = 0;
    param->weight = copy_entry(surgeon, param->weight);
    param->states = arena_alloc(&surgeon->scratch, param->state_count + 1, sizeof *param->states);
    for (size_t i = 0; source && i < source->state_count; i++)
        param->states[i] = copy_entry(surgeon, source->states[i]);
    if (param->weight && param->weight->tied_to != NONE)
        made->tie = surgeon->params.at[param->weight->tied_to]->tie;
    vec_push(&surgeon->params, made);
    return made;
}

static struct new_param *param_at(const struct surgeon *surgeon, const json_t *step, const char *key)
{
    const struct param *param = json_get_text(step, key) ? model_param(surgeon->base, json_get_text(step, key)) : NULL;
    return param ? surgeon->params.at[param->number] : NULL;
}

static void mark_all(const struct surgeon *surgeon, const struct param *param)
{
    if (param->weight)
        mark(surgeon, param->weight);
    for (size_t i = 0; i < param->state_count; i++)
        mark(surgeon, param->states[i]);
}

static int give_name(struct surgeon *surgeon, struct param *param, const char *fqn, struct error *err)
{
    if (!fqn)
        return misfit(err);
    if (value_is_set(param_details(param)->nested_states))
        return fail(err, EINVAL,
                    "the states of %s are no plain tensors, so they cannot take another name; --drop optim/%s first",
                    param->fqn, param->fqn);
    param_set_fqn(param, arena_strdup(&surgeon->scratch, fqn), surgeon->arena);
    mark_all(surgeon, param);
    return 0;
}

static void lose_master(struct param *param)
{
    if (param->weight)
        ((struct entry *)param->weight)->is_master = false;
}

static void leave_optimizer(struct surgeon *surgeon, struct param *param)
{
    surgeon->moves_members |= param_is_optimized(param);
    param->group = param->position = NONE;
    param->is_listed = false;
    param->state_count = 0;
    param->saved_name = (struct value){0};
    if (param->details)
        param_edit_details(param, surgeon->arena)->nested_states = (struct value){0};
    param->lost_state = NULL;
    lose_master(param);
}

static int step_freeze(struct surgeon *surgeon, const json_t *step, struct new_param *subject, struct error *err)
{
    (void)step, (void)err;
    leave_optimizer(surgeon, &subject->param);
    subject->is_dropped =
        !subject->param.weight && value_kind(param_details(&subject->param)->extra_state) == VALUE_ABSENT;
    return 0;
}

static int step_drop(struct surgeon *surgeon, const json_t *step, struct new_param *subject, struct error *err)
{
    (void)step, (void)err;
    leave_optimizer(surgeon, &subject->param);
    subject->is_dropped = true;
    return 0;
}

static int step_rename(struct surgeon *surgeon, const json_t *step, struct new_param *subject, struct error *err)
{
    return give_name(surgeon, &subject->param, json_get_text(step, "to"), err);
}

static int step_copy(struct surgeon *surgeon, const json_t *step, struct new_param *subject, struct error *err)
{
    struct new_param *copy = surgeon_add_param(surgeon, subject->source);
    const struct new_param *before = param_at(surgeon, step, "before"), *after = param_at(surgeon, step, "after"),
                           *stepped_before = param_at(surgeon, step, "stepped_before"),
                           *stepped_after = param_at(surgeon, step, "stepped_after");
    if (before || after)
        copy->place = before ? 2 * before->source->number - 1 : 2 * after->source->number + 1;
    if (stepped_before || stepped_after)
        copy->turn = stepped_before ? turn_of(stepped_before->source) - 1 : turn_of(stepped_after->source) + 1;
    surgeon->moves_members |= param_is_optimized(&copy->param);
    return give_name(surgeon, &copy->param, json_get_text(step, "to"), err);
}

static struct entry *new_entry(struct surgeon *surgeon, enum role role, const char *state)
{
    return copy_entry(surgeon, &(struct entry){.role = role,
                                               .path = "",
                                               .state = state,
                                               .tied_to = NONE,
                                               .named_by = surgeon->base->from->traits.named_by,
                                               .saved_key = ""});
}

/* The new holder keeps its own turn if it has one, since a trainer lists a tied weight where it first meets it. */
static int take_over(struct surgeon *surgeon, struct new_param *heir, struct new_param *holder, struct error *err)
{
    struct param own = heir->param;
    bool keeps_turn = param_is_optimized(&own) && own.group == holder->param.group;
    surgeon->loses_order |= !keeps_turn && param_is_optimized(&holder->param);
    heir->turn = keeps_turn ? heir->turn : holder->turn;
    heir->tie = holder->tie;
    heir->param = holder->param;
    heir->param.weight = copy_entry(surgeon, holder->param.weight);
    heir->param.saved_name = own.saved_name;
    return give_name(surgeon, &heir->param, own.fqn, err);
}

static int step_tie(struct surgeon *surgeon, const json_t *step, struct new_param *alias, struct error *err)
{
    struct new_param *holder = param_at(surgeon, step, "to");
    if (!holder || holder == alias || !holder->param.weight || !json_get_text(step, "name"))
        return misfit(err);
    if (!alias) {
        alias = surgeon_add_param(surgeon, NULL);
        alias->param.fqn = arena_strdup(&surgeon->scratch, json_get_text(step, "name"));
    }
    if (json_is_true(json_object_get(step, "leads"))) {
        struct new_param *heir = alias;
        if (take_over(surgeon, heir, holder, err) < 0)
            return -1;
        alias = holder;
        holder = heir;
    }
    alias->param.weight = copy_entry(surgeon, holder->param.weight);
    alias->tie = holder->tie;
    if (alias->place < holder->place) { /* The name that has the master must come first. */
        alias->place = holder->place;
        alias->sequence = holder->sequence + 1;
    }
    leave_optimizer(surgeon, &alias->param);
    mark_all(surgeon, &alias->param);
    return 0;
}

static int step_tensor(struct surgeon *surgeon, const json_t *step, struct new_param *subject, struct error *err)
{
    struct param *param = &subject->param;
    const char *state = json_get_text(step, "state");
    const json_t *recipe = json_object_get(step, "tensor");
    const struct entry *entry = state ? param_state(param, state) : param->weight;
    if (!entry && state && recipe) {
        const struct entry **states = arena_alloc(&surgeon->scratch, param->state_count + 1, sizeof *states);
        param->states = memcpy(states, param->states, param->state_count * sizeof *states);
        entry = states[param->state_count++] = new_entry(surgeon, ROLE_STATE, arena_strdup(surgeon->arena, state));
        ((struct entry *)entry)->is_number = json_is_true(json_object_get(step, "is_number"));
    }
    if (!entry || !(recipe || state))
        return misfit(err);
    if (!recipe) {
        size_t kept = 0;
        for (size_t i = 0; i < param->state_count; i++)
            if (param->states[i] != entry)
                param->states[kept++] = param->states[i];
        param->state_count = (uint32_t)kept;
        if (text_is(state, MASTER))
            lose_master(param);
        return 0;
    }
    return change_tensor(surgeon, recipe, entry, err);
}

static int step_add(struct surgeon *surgeon, const json_t *step, struct new_param *absent, struct error *err)
{
    struct new_param *made = surgeon_add_param(surgeon, NULL);
    struct param *param = &made->param;
    const json_t *states = json_object_get(step, "states");
    int64_t group = count_at(step, "group");
    param->weight = new_entry(surgeon, ROLE_MODEL, NULL);
    if (absent || group >= (int64_t)surgeon->groups.count ||
        change_tensor(surgeon, json_object_get(step, "tensor"), param->weight, err) < 0)
        return misfit(err);
    if (group >= 0) {
        param->group = group;
        param->optimizer = (int32_t)surgeon->groups.at[group].optimizer;
        param->is_listed = true;
        param->position = made->turn = INT64_MAX;
        surgeon->moves_members = surgeon->loses_order = true;
    }
    for (size_t i = 0; group >= 0 && i < json_array_size(states); i++)
        if (step_tensor(surgeon, json_array_get(states, i), made, err) < 0)
            return -1;
    return give_name(surgeon, param, json_get_text(step, "name"), err);
}

/* Values. */

static struct value parsed_value(struct surgeon *surgeon, const json_t *step)
{
    const char *text = json_get_text(step, "json");
    return text ? value_parse_json(surgeon->heap, text, strlen(text), "", &(struct error){0}) : (struct value){0};
}

static size_t member_called(struct value container, const char *name)
{
    struct buffer text = {0};
    size_t i = 0;
    for (; i < value_length(container); i++) {
        text.length = 0;
        if (value_is_dict(container))
            value_key_text(&text, value_key(container, i));
        else
            buffer_int(&text, (int64_t)i);
        if (text_is(buffer_text(&text), name))
            break;
    }
    buffer_free(&text);
    return i;
}

/* Gives `old` with another value at the end of these keys, or an absent value if they lead nowhere. */
static struct value replaced(struct pickle *heap, struct value old, const json_t *keys, size_t depth,
                             struct value value)
{
    VEC(struct value) items = {0};
    const char *key = json_string_value(json_array_get(keys, depth));
    if (key && !value_length(old) && value_is_dict(value_state(old)))
        old = value_state(old); /* Megatron's arguments are an object, which becomes the dict of its attributes. */
    bool is_dict = value_is_dict(old);
    if (!key && value_kind(old) == VALUE_TUPLE && value_kind(value) == VALUE_LIST) { /* JSON has no tuples. */
        for (size_t i = 0; i < value_length(value); i++)
            vec_push(&items, value_at(value, i));
        value = value_new_like(heap, old, items.at, items.count);
        vec_free(&items);
    }
    if (!key)
        return value;
    size_t place = member_called(old, key), count = value_length(old);
    value = depth < MAX_NESTING && (is_dict || place < count)
                ? replaced(heap, value_at(old, place), keys, depth + 1, value)
                : (struct value){0};
    if (value_kind(value) == VALUE_ABSENT)
        return value;
    for (size_t i = 0; i < count + (place == count); i++) {
        if (is_dict)
            vec_push(&items, i < count ? value_key(old, i) : value_new_string(heap, key));
        vec_push(&items, i == place ? value : value_at(old, i));
    }
    struct value made = value_new_like(heap, old, items.at, items.count);
    vec_free(&items);
    return value_equal(value_at(made, place), value) ? made : (struct value){0};
}

static int step_extra(struct surgeon *surgeon, const json_t *step, struct new_param *none, struct error *err)
{
    (void)none;
    const char *path = json_get_text(step, "path");
    if (!text_after(path, "extra/"))
        return misfit(err);
    const struct entry *known = model_find(surgeon->base, path);
    struct entry *extra = known && known->role == ROLE_EXTRA ? &surgeon->extras.at[known->number] : NULL;
    for (size_t i = surgeon->base->extras.count; i < surgeon->extras.count; i++)
        extra = text_is(surgeon->extras.at[i].path, path) ? &surgeon->extras.at[i] : extra;
    if (!extra) {
        vec_push(&surgeon->extras, *new_entry(surgeon, ROLE_EXTRA, NULL));
        extra = &surgeon->extras.at[surgeon->extras.count - 1];
        extra->path = arena_strdup(surgeon->arena, path);
        extra->fqn = text_last(extra->path, '/');
    }
    if (json_object_get(step, "tensor"))
        return change_tensor(surgeon, json_object_get(step, "tensor"), extra, err);
    if (!json_object_get(step, "json")) {
        extra->path = NULL;
        return 0;
    }
    extra->value = replaced(surgeon->heap, extra->value, json_object_get(step, "keys"), 0, parsed_value(surgeon, step));
    extra->tensor = extra->stored = NULL;
    mark(surgeon, extra);
    if (text_has_suffix(path, "/config") && is_model_config(extra->value))
        surgeon->config = extra->value;
    return value_kind(extra->value) == VALUE_ABSENT
               ? fail(err, EINVAL, "%s is a Python object that cannot be written again with another value", path)
               : 0;
}

static int step_option(struct surgeon *surgeon, const json_t *step, struct new_param *none, struct error *err)
{
    (void)none;
    int64_t group = count_at(step, "group");
    struct value value = parsed_value(surgeon, step);
    if (group < 0 || (size_t)group >= surgeon->groups.count || !json_get_text(step, "key") ||
        value_kind(value) == VALUE_ABSENT)
        return misfit(err);
    struct value *options = &surgeon->groups.at[group].options;
    *options = dict_with(surgeon->heap, *options, json_get_text(step, "key"), value);
    return 0;
}

static int step_ungroup(struct surgeon *surgeon, const json_t *step, struct new_param *none, struct error *err)
{
    (void)step, (void)none;
    vec_each (each, &surgeon->params)
        if ((*each)->param.group != NONE)
            return misfit(err);
    surgeon->groups.count = 0;
    return 0;
}

static const struct {
    const char *name;
    int (*apply)(struct surgeon *surgeon, const json_t *step, struct new_param *subject, struct error *err);
    bool needs_param;
} STEPS[] = {
    {.name = "drop", .apply = step_drop, .needs_param = true},
    {.name = "freeze", .apply = step_freeze, .needs_param = true},
    {.name = "rename", .apply = step_rename, .needs_param = true},
    {.name = "copy", .apply = step_copy, .needs_param = true},
    {.name = "tensor", .apply = step_tensor, .needs_param = true},
    {.name = "add", .apply = step_add},
    {.name = "tie", .apply = step_tie},
    {.name = "extra", .apply = step_extra},
    {.name = "option", .apply = step_option},
    {.name = "ungroup", .apply = step_ungroup},
};

int surgeon_apply_step(struct surgeon *surgeon, const json_t *step, struct error *err)
{
    struct new_param *subject = param_at(surgeon, step, "name");
    for (size_t i = 0; i < COUNT_OF(STEPS); i++)
        if (text_is(STEPS[i].name, json_get_text(step, "do")) && (subject || !STEPS[i].needs_param))
            return STEPS[i].apply(surgeon, step, subject, err);
    return misfit(err);
}
