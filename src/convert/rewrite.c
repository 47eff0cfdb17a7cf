#include "convert/rewrite.h"

#include "base/checked.h"
#include "codec/pickle_build.h"
#include "codec/pickle_write.h"
#include "convert/scheduler.h"
#include "tensor/cast.h"
#include "tensor/derive.h"

/* Shared parts are rewritten each time that they are met, so a small pickle could otherwise take for ever. */
#define MOST_STEPS (8 * MAX_ITEMS)

struct value rewriter_hold(struct rewriter *rewriter, struct held_tensor held)
{
    vec_push(&rewriter->held, held);
    return value_new_reference(rewriter->carrier.heap,
                               arena_format(rewriter->carrier.arena, "%zu", rewriter->held.count - 1));
}

const struct held_tensor *rewriter_referent(const struct rewriter *rewriter, const char *path)
{
    int64_t number = 0;
    text_to_count(path, &number);
    return &rewriter->held.at[number];
}

void rewriter_free(struct rewriter *rewriter)
{
    vec_free(&rewriter->held);
    map_free(&rewriter->ties);
}

bool rewriter_array(struct torchsave *save, struct value value, struct array *array)
{
    struct error ignored;
    return save && value_kind(value) == VALUE_OBJECT && torchsave_unwrap(value, NULL).ref == value.ref &&
           torchsave_is_array(value) && torchsave_array(save, value, array, &ignored) == 0;
}

/* The reader shows one copy of a weight. Another is in a second file of the model, or is another rank's buffer. */
static struct tensor *weight_by_name(struct rewriter *rewriter, const struct site *site, const struct array *array)
{
    const struct fit *fit = rewriter->carrier.fit;
    const struct param *param = model_param(fit->model, site->key);
    struct tensor *weight = map_get(&fit->weights, site->key);
    if (!weight || !(rewriter->holds_copy || (param && param->weight && text_is(param->weight->saved_key, site->name))))
        return NULL;
    if (!shape_equal(&weight->shape, &array->shape) ||
        (weight->dtype != array->dtype && !(dtype_is_float(weight->dtype) && cast_is_target(array->dtype))))
        return NULL;
    report_taken(rewriter->carrier.report, NULL);
    return tensor_cast(rewriter->carrier.arena, weight, array->dtype);
}

struct tensor *rewrite_array(struct rewriter *rewriter, const struct site *site, const struct array *array)
{
    struct carrier *carrier = &rewriter->carrier;
    struct refill request = {
        .array = array, .is_padded = value_is_set(rewriter->buffers) || strstr(site->name, "frozen_param_fragments.")};
    struct tensor *values = NULL;
    if (rewriter->locations && shape_count(&array->shape)) {
        values = refill(rewriter->locations, request, carrier->arena, carrier->report);
        values = values ? values : weight_by_name(rewriter, site, array);
    }
    if (values || !shape_count(&array->shape) || (site->is_wrapped && !dtype_is_float(array->dtype)))
        return values ? values : tensor_of_array(carrier->arena, array);
    struct site unowned = *site;
    unowned.kind = value_is_set(rewriter->buffers) ? SITE_RUN : site->kind;
    return carry_tensor(carrier, &unowned, tensor_of_array(carrier->arena, array));
}

/* Two names of one array stay two names of one array. */
static struct value rewrite_tensor(struct rewriter *rewriter, const struct site *site, const struct array *array)
{
    struct arena *arena = rewriter->carrier.arena;
    const char *identity =
        arena_format(arena, "%llu %d %s %s", (unsigned long long)array->storage.window.offset + array->skip,
                     array->dtype, shape_text(&array->shape).text, ints_text(array->strides, array->shape.ndim).text);
    const struct value *tie = map_get(&rewriter->ties, identity);
    if (tie && array->shape.ndim && !cursor_tensor(site->source))
        return *tie;
    struct value held = rewriter_hold(
        rewriter, (struct held_tensor){.tensor = rewrite_array(rewriter, site, array), .name = site->name});
    map_put(&rewriter->ties, identity, arena_copy(arena, &held, sizeof held));
    return held;
}

struct object_copy {
    struct rewriter *rewriter;
    struct site site;
};

static struct value replace_tensor(void *context, struct value value)
{
    struct object_copy *copy = context;
    struct array array;
    return rewriter_array(copy->rewriter->save, value, &array) ? rewrite_tensor(copy->rewriter, &copy->site, &array)
                                                               : (struct value){0};
}

/* A device mesh holds a tensor of ranks, which is the job's. So only floats are asked for within an object. */
struct value rewrite_object(struct rewriter *rewriter, const struct site *site, struct value value)
{
    struct object_copy copy = {.rewriter = rewriter, .site = *site};
    struct value subclass;
    torchsave_unwrap(value, &subclass);
    copy.site.is_wrapped = value_is_set(subclass) || value_is_a(value, "ShardedTensor");
    struct copier copier = {.heap = rewriter->carrier.heap, .replace = replace_tensor, .context = &copy};
    value = copier_copy(&copier, value);
    copier_free(&copier);
    return value;
}

static bool take_step(struct rewriter *rewriter, int depth)
{
    if (rewriter->steps++ < MOST_STEPS && depth <= MAX_NESTING)
        return true;
    report_refusal(rewriter->carrier.report,
                   "the template has a value that holds itself, or is nested too deeply to be rewritten");
    return false;
}

/* Whether there is a tensor, a group or a scheduler in the value, so that it cannot be replaced as a whole. */
static bool has_structure(struct rewriter *rewriter, struct value value, int depth)
{
    enum { DEEPEST_FIELD = 12 };
    if (value_kind(value) < VALUE_TUPLE || value_kind(value) == VALUE_GLOBAL || depth > DEEPEST_FIELD ||
        !take_step(rewriter, 0))
        return false;
    if (value_kind(value) == VALUE_PERSISTENT || value_is_sequence(value_get(value, "params")) ||
        is_scheduler(cursor_at_value(value)))
        return true;
    for (size_t i = 0; i < value_length(value); i++)
        if (has_structure(rewriter, value_at(value, i), depth + 1))
            return true;
    return has_structure(rewriter, value_arguments(value), depth + 1) ||
           has_structure(rewriter, value_state(value), depth + 1);
}

/* A module's extra state follows the name of its module. */
static void follow_extra_state(struct rewriter *rewriter, struct site *site)
{
    const struct fit *fit = rewriter->carrier.fit;
    const struct param *param = NULL;
    for (const char *name = site->key; fit->model && name && !param; name = text_after(strchr(name, '.'), "."))
        param = model_param(fit->model, name);
    const struct param *owner = param ? fit->pairs[param->number].owner : NULL;
    const char *path = owner ? value_reference(param_details(owner)->extra_state) : NULL;
    const struct entry *entry = path ? model_follow(fit->source, path) : NULL;
    if (entry)
        site->source = (struct cursor){.model = fit->source, .entry = entry, .value = entry->value};
}

/* Within a dict that both have, the keys that only the source has are kept too, but for those of ranks that are gone.
 */
static void add_other_keys(struct rewriter *rewriter, const struct site *site, struct value own, struct value dict)
{
    struct cursor source = site->source;
    for (size_t i = 0; value_is_dict(source.value) && i < value_length(source.value); i++) {
        const char *key = value_string(value_key(source.value, i));
        if (key && value_kind(value_get(own, key)) == VALUE_ABSENT && !strstr(key, "rank") &&
            carry_accepts(&rewriter->carrier,
                          (struct cursor){.entry = source.entry, .value = value_at(source.value, i)}))
            value_append(rewriter->carrier.heap, dict,
                         (struct value[]){value_key(source.value, i), value_at(source.value, i)}, 2);
    }
}

static struct value rewrite_members(struct rewriter *rewriter, const struct site *site, struct value value, int depth)
{
    struct carrier *carrier = &rewriter->carrier;
    struct value outer_buffers = rewriter->buffers;
    struct value members =
        value_is_dict(value) ? value_new_dict(carrier->heap, NULL, 0) : value_new_list(carrier->heap, NULL, 0);
    struct site parent = *site;
    if (value_is_set(flat_masters(value))) { /* All else in the dict describes how the buffers are laid out. */
        rewriter->buffers = value;
        parent.kind = SITE_JOB;
    }
    for (size_t i = 0; i < value_length(value); i++) {
        struct site child =
            site_below(carrier, &parent, member_name(carrier->arena, value, i), cursor_at_value(value_at(value, i)));
        if (text_has_suffix(child.key, "_extra_state"))
            follow_extra_state(rewriter, &child);
        if (child.kind == SITE_DROPPED && value_is_dict(value)) {
            report_taken(carrier->report, NULL);
            continue;
        }
        struct value pair[] = {value_key(value, i), rewrite_at(rewriter, &child, value_at(value, i), depth + 1)};
        value_append(carrier->heap, members, pair + !value_is_dict(value), value_is_dict(value) ? 2 : 1);
    }
    if (depth > 0 && site->kind == SITE_RUN && value_is_dict(value))
        add_other_keys(rewriter, site, value, members);
    rewriter->buffers = outer_buffers;
    return container_like(carrier->heap, value, members);
}

static bool has_text_keys(struct value value)
{
    return value_is_dict(value) && value_string(value_key(value, 0));
}

struct value rewrite_at(struct rewriter *rewriter, const struct site *site, struct value value, int depth)
{
    struct carrier *carrier = &rewriter->carrier;
    struct array array;
    if (!take_step(rewriter, depth))
        return value_new_none(carrier->heap);
    if (rewriter_array(rewriter->save, value, &array))
        return rewrite_tensor(rewriter, site, &array);
    struct value optimizer = rewriter->locations ? rewrite_optimizer(rewriter, site, value, depth) : (struct value){0};
    if (value_is_set(optimizer))
        return optimizer;
    bool is_container = value_is_dict(value) || value_is_sequence(value);
    if (site->kind == SITE_JOB &&
        !(is_container && value_is_set(rewriter->buffers) && has_structure(rewriter, value, 0)))
        return rewrite_object(rewriter, site, value);
    if (is_container && (has_text_keys(value) || site->source.folder || has_structure(rewriter, value, 0)))
        return rewrite_members(rewriter, site, value, depth);
    if (has_structure(rewriter, value, 0))
        return rewrite_object(rewriter, site, value);
    struct value carried = carry_value(carrier, site, value);
    return carried.pickle == value.pickle && carried.ref == value.ref ? rewrite_object(rewriter, site, value)
                                                                      : value_copy(carrier->heap, carried);
}

static struct value hide_tensor(void *rewriter, struct value value)
{
    struct rewriter *own = rewriter;
    struct array array;
    return rewriter_array(own->save, value, &array) ? value_new_none(own->carrier.heap) : (struct value){0};
}

/* Whether the template's file loads with weights_only=True. The new one must then do so too. */
static bool is_plain(struct rewriter *rewriter, struct value value)
{
    struct copier copier = {.heap = rewriter->carrier.heap, .replace = hide_tensor, .context = rewriter};
    value = copier_copy(&copier, value);
    copier_free(&copier);
    return !value_obstacle(value, UNPICKLER_WEIGHTS_ONLY);
}

struct value rewrite(struct rewriter *rewriter, const char *label, struct value value)
{
    struct carrier *carrier = &rewriter->carrier;
    carrier->is_plain = is_plain(rewriter, value);
    carrier->may_reshape = true;
    struct site site = site_of_file(carrier, label, rewriter->rank, cursor_at_value(value));
    return rewrite_at(rewriter, &site, value, 0);
}

struct value container_like(struct pickle *heap, struct value like, struct value members)
{
    VEC(struct value) items = {0};
    for (size_t i = 0; i < value_length(members); i++) {
        if (value_is_dict(members))
            vec_push(&items, value_key(members, i));
        vec_push(&items, value_at(members, i));
    }
    struct value container = value_new_like(heap, like, items.at, items.count);
    vec_free(&items);
    return container;
}
