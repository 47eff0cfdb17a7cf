/* Rewrites an optimizer's state dict: {state: {id: states}, param_groups: [...]}. An id stands for one parameter, or in
 * ZeRO for a flat buffer of many. A template that was saved before its first step has no states, so these are made in
 * the form that it gives their master or their weight. */
#include "base/checked.h"
#include "codec/pickle_build.h"
#include "convert/rewrite.h"
#include "model/groups.h"
#include "tensor/cast.h"
#include "tensor/derive.h"

struct optimizer_rewriter {
    struct rewriter *rewriter;
    struct pickle *heap;
    struct arena *arena;
    struct report *report;
    const struct model *model;
    struct site site;
    struct members members;
    size_t first_group;
    struct map by_name; /* the parameters by their names or ids in the state dict */

    struct torchsave weights; /* the file of this rank's weights, once it is needed */
    const struct file *weights_file;
};

struct value flat_masters(struct value dict)
{
    static const char *const keys[] = {"single_partition_of_fp32_groups", "fp32_flat_groups", "fp32_groups_flat"};
    enum { MOST_KEYS = 64 };
    for (size_t i = 0; value_length(dict) <= MOST_KEYS && i < COUNT_OF(keys); i++)
        if (value_is_sequence(value_get(dict, keys[i])))
            return value_get(dict, keys[i]);
    return (struct value){0};
}

static struct value hold_entry(struct optimizer_rewriter *own, const struct entry *entry)
{
    report_written(own->report, entry->path);
    return rewriter_hold(
        own->rewriter,
        (struct held_tensor){.tensor = entry->tensor, .name = entry->path, .is_number = entry->is_number});
}

/* An option that the template has as a tensor stays one. */
static struct value rewrite_option(struct optimizer_rewriter *own, struct value saved, struct value fitted)
{
    struct array array;
    uint8_t element[MAX_ELEMENT_BYTES];
    double number;
    if (rewriter_array(own->rewriter->save, saved, &array) && value_number(fitted, &number) &&
        cast_from_double(element, array.dtype, number))
        return rewriter_hold(own->rewriter, (struct held_tensor){.tensor = tensor_constant(own->arena, array.dtype,
                                                                                           &array.shape, element),
                                                                 .name = "an option"});
    if (value_kind(fitted) != VALUE_ABSENT && rewriter_array(own->rewriter->save, saved, &array)) {
        report_inexact(own->report,
                       "the groups have an option that is a tensor of several elements, which would be the template's");
        return rewriter_hold(own->rewriter,
                             (struct held_tensor){.tensor = tensor_of_array(own->arena, &array), .name = "an option"});
    }
    return value_kind(fitted) == VALUE_ABSENT ? rewrite_object(own->rewriter, &own->site, saved) : fitted;
}

static struct value rewrite_groups(struct optimizer_rewriter *own, struct value groups)
{
    struct value list = value_new_list(own->heap, NULL, 0);
    for (size_t g = 0; g < value_length(groups); g++) {
        struct value saved = value_at(groups, g), group = value_new_dict(own->heap, NULL, 0);
        struct value options = group_options(own->model, (int64_t)(own->first_group + g));
        for (size_t i = 0; i < value_length(saved); i++) {
            const char *key = value_string(value_key(saved, i));
            struct value option = rewrite_option(
                own, value_at(saved, i), key && !is_member_key(key) ? value_get(options, key) : (struct value){0});
            value_append(own->heap, group, (struct value[]){value_key(saved, i), option}, 2);
        }
        report_written(own->report, arena_format(own->arena, "group %zu", own->first_group + g));
        value_append(own->heap, list, (struct value[]){container_like(own->heap, saved, group)}, 1);
    }
    return container_like(own->heap, groups, list);
}

/* Stages 1 and 2 save a master without the padding at its end, and the states with it. BF16_Optimizer, which has no
 * stage, pads both. */
static struct value states_of_buffer(struct optimizer_rewriter *own, size_t group, int64_t buffer, struct value saved)
{
    struct rewriter *rewriter = own->rewriter;
    const struct param *first = members_at(&own->members, group, 0);
    struct value states = value_new_dict(own->heap, NULL, 0);
    struct array master, like;
    if (!rewriter_array(rewriter->save, value_at(flat_masters(rewriter->buffers), (size_t)buffer), &master) ||
        master.shape.ndim != 1)
        return saved;
    struct value paddings =
        value_get(value_is_set(value_get(rewriter->buffers, "zero_stage")) ? rewriter->buffers : (struct value){0},
                  "group_paddings");
    int64_t padding = value_int_or(value_at(paddings, (size_t)buffer), 0);
    for (size_t i = 0; i < first->state_count; i++) {
        const struct entry *state = first->states[i];
        bool has_like = rewriter_array(rewriter->save, value_get(saved, state->state), &like);
        struct refill request = {.array = &master,
                                 .is_padded = true,
                                 .state = state->state,
                                 .count = has_like ? shape_count(&like.shape)
                                                   : master.shape.dim[0] + min_i64(padding, 2 * MAX_RANKS)};
        if (text_is(state->state, MASTER))
            continue;
        for (size_t k = 0; own->report && state->form == FORM_SCALAR && k < members_count(&own->members, group); k++)
            report_written(own->report,
                           path_of_state(own->arena, members_at(&own->members, group, k)->fqn, state->state));
        struct tensor *flat =
            state->form == FORM_SCALAR ? NULL : refill(rewriter->locations, request, own->arena, own->report);
        if (flat || state->form == FORM_SCALAR)
            dict_add(own->heap, states, state->state,
                     flat ? rewriter_hold(rewriter, (struct held_tensor){.tensor = flat, .name = state->path})
                          : hold_entry(own, state));
        else if (request.count)
            report_refusal(own->report, "%s: the template does not show which parameters lie in its buffer %lld",
                           master.storage.window.file->name, (long long)buffer);
        else
            dict_add(own->heap, states, state->state,
                     rewriter_hold(rewriter, (struct held_tensor){.tensor = tensor_of_array(own->arena, &master),
                                                                  .name = state->path}));
    }
    return states;
}

/* The weight as this rank saved it, if that is a DTensor or the like; otherwise an absent value. */
static struct value wrapped_weight(struct optimizer_rewriter *own, const struct entry *weight)
{
    const struct provenance *from = own->model->from;
    const struct file *wanted = own->weights_file;
    struct error ignored;
    for (const struct param *param = model_next_param(own->model, NONE);
         !wanted && own->rewriter->rank != NONE && param; param = model_next_param(own->model, param->number))
        for (size_t i = 0; param->weight && i < param->weight->stored->pieces.count; i++)
            if (param->weight->stored->pieces.at[i].rank == own->rewriter->rank)
                wanted = piece_file(&param->weight->stored->pieces.at[i]);
    if (wanted && !own->weights_file) {
        own->weights_file = wanted;
        torchsave_open(&own->weights, (struct packed){.window = window_whole((struct file *)wanted)}, false, &ignored);
    }
    struct cursor cursor = cursor_at_value(own->weights.root);
    const char *key = weight ? weight->saved_key : "";
    for (size_t i = 0; i < value_length(from->weights.steps); i++) {
        const char *step = key_text(own->arena, value_at(from->weights.steps, i));
        cursor = cursor_child(cursor, step);
        key = text_after(text_after(key, step), ".");
    }
    struct value subclass, saved = key ? value_get(cursor.value, key) : (struct value){0};
    torchsave_unwrap(saved, &subclass);
    return value_is_set(subclass) ? saved : (struct value){0};
}

struct wrapping {
    struct optimizer_rewriter *own;
    const struct entry *state;
};

static struct value replace_shard(void *context, struct value value)
{
    const struct wrapping *wrapping = context;
    struct optimizer_rewriter *own = wrapping->own;
    struct array array;
    if (!rewriter_array(&own->weights, value, &array))
        return (struct value){0};
    struct tensor *shard = refill(own->rewriter->locations,
                                  (struct refill){.array = &array,
                                                  .state = wrapping->state->state,
                                                  .param = model_param_at(own->model, wrapping->state->number)},
                                  own->arena, own->report);
    if (!shard && shape_count(&array.shape) && dtype_is_float(array.dtype))
        report_refusal(own->report, "the template does not show how %s is cut among the ranks; save it after a step",
                       wrapping->state->path);
    shard = shard && cast_is_target(array.dtype) ? tensor_cast(own->arena, shard, array.dtype)
                                                 : tensor_of_array(own->arena, &array);
    return rewriter_hold(own->rewriter, (struct held_tensor){.tensor = shard, .name = wrapping->state->path});
}

static bool are_cut_alike(const struct tensor *a, const struct tensor *b)
{
    return a->pieces.count == b->pieces.count &&
           (!a->pieces.count ||
            memcmp(a->pieces.at[0].size, b->pieces.at[0].size, (size_t)a->shape.ndim * sizeof(int64_t)) == 0);
}

/* An id that nothing names is cut like the weights of its shape, provided that those are all cut alike. */
static const struct entry *weight_like(struct optimizer_rewriter *own, const struct param *param)
{
    const struct entry *found =
        model_param_at(own->model, own->rewriter->carrier.fit->pairs[param->number].named->number)->weight;
    if (found || own->rewriter->rank == NONE || !param->shape)
        return found;
    model_each_param (other, own->model) {
        if (!other->weight || !shape_equal(other->shape, param->shape))
            continue;
        if (found && !are_cut_alike(found->stored, other->weight->stored))
            report_refusal(
                own->report,
                "the template does not show how the states of %s are cut among the ranks; save it after a step",
                param->fqn);
        found = found && other->weight->stored->pieces.count <= found->stored->pieces.count ? found : other->weight;
    }
    return found;
}

static struct value new_states(struct optimizer_rewriter *own, const struct param *param)
{
    const struct entry *weight = weight_like(own, param);
    struct value states = value_new_dict(own->heap, NULL, 0), wrapped = wrapped_weight(own, weight);
    for (size_t i = 0; i < param->state_count; i++) {
        struct wrapping wrapping = {.own = own, .state = param->states[i]};
        struct copier copier = {.heap = own->heap, .replace = replace_shard, .context = &wrapping};
        bool is_cut = value_is_set(wrapped) && wrapping.state->tensor->shape.ndim > 0;
        dict_add(own->heap, states, wrapping.state->state,
                 is_cut ? copier_copy(&copier, wrapped) : hold_entry(own, wrapping.state));
        copier_free(&copier);
    }
    return states;
}

/* A single value goes by its name, since it may be a Python number, or one tensor that many parameters share. */
static struct value states_of_param(struct optimizer_rewriter *own, const struct param *param, struct value saved)
{
    if (!value_length(saved))
        return param ? new_states(own, param) : saved;
    struct value states = value_new_dict(own->heap, NULL, 0);
    for (size_t i = 0; i < value_length(saved); i++) {
        const char *name = member_name(own->arena, saved, i);
        const struct entry *state = param_state(param, name);
        struct site site = {
            .name = arena_format(own->arena, "the state %s of %s", name, param ? param->fqn : "a parameter"),
            .key = name};
        struct value subclass, value = value_at(saved, i);
        torchsave_unwrap(value, &subclass);
        value = state && !state->tensor->shape.ndim && !value_is_set(subclass)
                    ? hold_entry(own, state)
                    : rewrite_at(own->rewriter, &site, value, MAX_NESTING / 2);
        value_append(own->heap, states, (struct value[]){value_key(saved, i), value}, 2);
    }
    return container_like(own->heap, saved, states);
}

static struct value rewrite_states(struct optimizer_rewriter *own, struct value table, struct value groups)
{
    struct value states = value_new_dict(own->heap, NULL, 0);
    struct map saved = {0}, done = {0};
    bool is_flat = value_is_set(own->rewriter->buffers);
    for (size_t i = 0; i < value_length(table); i++)
        map_put(&saved, member_name(own->arena, table, i),
                arena_copy(own->arena, (struct value[]){value_at(table, i)}, sizeof(struct value)));
    for (size_t g = 0, group = own->first_group; g < value_length(groups) && group < own->model->groups.count;
         g++, group++) {
        struct value ids = value_get(value_at(groups, g), "params");
        size_t count = members_count(&own->members, group);
        for (size_t i = 0; count && (is_flat || count == value_length(ids)) && i < value_length(ids); i++) {
            struct value id = value_at(ids, i);
            const char *name = key_text(own->arena, id);
            const struct value *found = map_get(&saved, name);
            struct value before = found ? *found : (struct value){0};
            struct value made = is_flat ? states_of_buffer(own, group, value_int_or(id, NONE), before)
                                        : states_of_param(own, members_at(&own->members, group, i), before);
            if (found || value_length(made))
                value_append(own->heap, states, (struct value[]){id, made}, 2);
            map_put(&done, name, own);
        }
    }
    for (size_t i = 0; i < value_length(table); i++) {
        const char *name = member_name(own->arena, table, i);
        if (!map_get(&done, name))
            value_append(own->heap, states,
                         (struct value[]){value_key(table, i),
                                          states_of_param(own, map_get(&own->by_name, name), value_at(table, i))},
                         2);
    }
    map_free(&saved);
    map_free(&done);
    return container_like(own->heap, table, states);
}

/* Which of the template's optimizers lies at this site, or NONE. A reader that puts one together from several files
 * records no site for it. */
static int64_t optimizer_at(const struct model *model, const struct site *site, int depth, struct arena *arena)
{
    const struct provenance *from = model->from;
    int64_t found = NONE, matches = 0;
    if (from->optimizers.count == 1 && (from->traits.shares_step || depth == 0))
        return 0;
    vec_each (optimizer, &from->optimizers) {
        const char *name = "";
        for (size_t i = 0; i < value_length(optimizer->container.steps); i++)
            name = arena_format(arena, "%s%s%s", name, i ? "." : "",
                                key_text(arena, value_at(optimizer->container.steps, i)));
        if (value_length(optimizer->container.steps) == (size_t)depth && text_has_suffix(site->name, name) &&
            matches++ == 0)
            found = optimizer - from->optimizers.at;
    }
    return matches == 1 ? found : NONE;
}

static bool is_group_list(struct value value)
{
    return value_kind(value) == VALUE_LIST && value_is_sequence(value_get(value_at(value, 0), "params"));
}

/* ColossalAI keeps the list of groups in one file, and parts of the table of states in others. */
static bool is_bare_table(const struct rewriter *rewriter, struct value value)
{
    return value_kind(value_key(value, 0)) == VALUE_INT && value_is_dict(value_at(value, 0)) && rewriter->save &&
           locations_include(rewriter->locations, rewriter->save->window.file);
}

static struct value rewrite_state_dict(struct optimizer_rewriter *own, struct value value)
{
    struct value dict = value_new_dict(own->heap, NULL, 0), groups = value_get(value, "param_groups");
    for (size_t i = 0; i < value_length(value); i++) {
        const char *key = member_name(own->arena, value, i);
        struct value member = value_at(value, i);
        struct site site = site_below(&own->rewriter->carrier, &own->site, key, cursor_at_value(member));
        member = text_is(key, "param_groups") ? rewrite_groups(own, member)
                 : text_is(key, "state")      ? rewrite_states(own, member, groups)
                                              : rewrite_at(own->rewriter, &site, member, MAX_NESTING / 2);
        value_append(own->heap, dict, (struct value[]){value_key(value, i), member}, 2);
    }
    return container_like(own->heap, value, dict);
}

struct value rewrite_optimizer(struct rewriter *rewriter, const struct site *site, struct value value, int depth)
{
    const struct carrier *carrier = &rewriter->carrier;
    const struct model *model = carrier->fit->model;
    bool is_whole = value_is_dict(value) && is_group_list(value_get(value, "param_groups"));
    if (!is_whole && !(depth == 0 && (is_group_list(value) || is_bare_table(rewriter, value))))
        return (struct value){0};
    int64_t number = optimizer_at(model, site, depth, carrier->arena);
    if (number == NONE)
        return (struct value){0};
    struct optimizer_rewriter own = {.rewriter = rewriter,
                                     .heap = carrier->heap,
                                     .arena = carrier->arena,
                                     .report = carrier->report,
                                     .model = model,
                                     .site = *site};
    members_find(model, &own.members);
    while (own.first_group < model->groups.count && model->groups.at[own.first_group].optimizer != number)
        own.first_group++;
    vec_each (param, &own.members.all)
        if ((*param)->optimizer == number)
            map_put(&own.by_name,
                    value_is_set((*param)->saved_name) ? key_text(own.arena, (*param)->saved_name) : (*param)->fqn,
                    *param);
    value = is_whole               ? rewrite_state_dict(&own, value)
            : is_group_list(value) ? rewrite_groups(&own, value)
                                   : rewrite_states(&own, value, (struct value){0});
    if (own.weights_file)
        torchsave_close(&own.weights);
    members_free(&own.members);
    map_free(&own.by_name);
    return value;
}
