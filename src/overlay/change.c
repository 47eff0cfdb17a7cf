#include "overlay/change.h"

#include "base/checked.h"
#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "model/groups.h"
#include "overlay/store.h"
#include "tensor/cast.h"
#include "tensor/derive.h"

enum { BLOCK_BYTES = 1 << 20 };

static int check_padding(const struct region *value, int64_t real, char *block, struct error *err)
{
    size_t size = dtype_size(value->dtype);
    for (uint64_t at = (uint64_t)real * size, end = region_bytes(value); at < end; at += BLOCK_BYTES) {
        size_t length = min_u64(BLOCK_BYTES, end - at);
        if (region_read(value, value->dtype, at, length, block, err) < 0)
            return -1;
        for (size_t i = 0; i < length; i++)
            if (block[i] & (dtype_is_float(value->dtype) && (i + 1) % size == 0 ? 0x7f : 0xff)) /* -0.0 is zero too */
                return fail(err, EINVAL, "its padding, past element %lld, is not zero", (long long)real);
    }
    return 0;
}

/* Streams the first `count` elements to a durable file. */
static int write_data(struct overlay *overlay, const struct region *value, int64_t count, struct data_file *file,
                      struct error *err)
{
    if (data_create(overlay, file, err) < 0)
        return -1;
    char *block = xmalloc(BLOCK_BYTES);
    int rc = check_padding(value, count, block, err);
    free(block);
    return rc < 0 || data_write(overlay, file, value, (uint64_t)count * dtype_size(value->dtype), 0, err) < 0
               ? -1
               : data_sync(overlay, file, err);
}

/* A master refers to the saved weight, and so takes no disk; only a weight that has been written is copied. */
static int copy_written_weight(struct overlay *overlay, const struct entry *weight, const char *path, enum dtype dtype,
                               struct error *err)
{
    struct region value = region_whole(weight->tensor);
    struct data_file file = {0};
    value.dtype = dtype;
    int rc = write_data(overlay, &value, region_count(&value), &file, err);
    if (rc == 0)
        rows_add_patch(overlay, path, &value, file.name);
    data_close(overlay, &file, rc == 0);
    return rc;
}

struct primer {
    struct overlay *overlay;
    const struct model *model;
    const struct priming *priming; /* NULL when a write primes */
    struct asking asking;
    const char *written; /* the state whose value the user is giving */
    bool stores;         /* it is in a transaction, and not only looking */
    size_t count;
};

static int prime_state(struct primer *primer, const struct param *param, const struct initial_state *state,
                       const char *path, struct error *err)
{
    const struct priming *priming = primer->priming;
    if (state->inexact && !primer->overlay->options->inexact && !text_is(state->name, primer->written))
        return fail(err, EINVAL, "%s: %s; pass --inexact to prime it all the same", path, state->inexact);
    primer->count++;
    if (priming && priming->report && (primer->stores || priming->dry_run))
        priming->report(priming->context, path, state);
    if (!primer->stores)
        return 0;
    struct change change = {.fqn = param->fqn,
                            .state = state->name,
                            .dtype = state->dtype,
                            .shape = state->shape,
                            .is_number = state->is_number,
                            .base = state->is_master ? BASE_WEIGHT : BASE_CONSTANT};
    memcpy(change.constant, state->value, sizeof change.constant);
    rows_add_change(primer->overlay, path, &change);
    if (state->is_master && param->weight && param->weight->change_path)
        return copy_written_weight(primer->overlay, param->weight, path, state->dtype, err);
    return 0;
}

static int prime_param(struct primer *primer, const char *fqn, struct error *err)
{
    const struct param *param = model_param(primer->model, fqn);
    if (!param || !(param->weight || param_is_optimized(param)))
        return fail(err, ENOENT, "%s: the model has no such parameter", fqn);
    if (!param_is_optimized(param) && primer->model->from->traits.named_by == NAMED_NONE)
        return fail(err, EINVAL, "%s: may be one of the optimizer's unnamed ids; name them with --names first", fqn);
    initial_states plan = {0};
    struct arena arena = {0};
    int rc = plan_missing(primer->model, param, &primer->asking, &plan, err);
    for (size_t i = 0; rc == 0 && i < plan.count; i++)
        rc = prime_state(primer, param, &plan.at[i], path_of_state(&arena, param->fqn, plan.at[i].name), err);
    vec_free(&plan);
    arena_free(&arena);
    return rc;
}

/* Slips that a trainer would notice only at its first step, such as YAML's reading 3e-4 as text. */
static int check_options(const json_t *group, const json_t *before, struct error *err)
{
    const char *key;
    const json_t *was;
    json_object_foreach ((json_t *)before, key, was) {
        const json_t *option = json_object_get(group, key);
        double number;
        if (json_is_number(was) && !json_to_number(option, &number) && (json_is_string(option) || text_is(key, "lr")))
            return fail(err, EINVAL, "`%s` must be a number, without quotes", key);
        if (json_is_array(was) && option && !json_is_array(option) && !json_is_null(option))
            return fail(err, EINVAL, "`%s` must be a list of %zu values, in brackets", key, json_array_size(was));
    }
    return 0;
}

static int check_new_group(const struct optimizer_kind *kind, const json_t *group, struct error *err)
{
    json_t *defaults = optimizer_defaults(kind);
    int rc = check_options(group, defaults, err);
    json_decref(defaults);
    return rc < 0 ? fail_in(err, "--set") : 0;
}

/* For a checkpoint with no optimizer at all; else NULL. Primed parameters join the one group by themselves. */
static json_t *make_group(const struct model *model, const struct priming *priming)
{
    json_t *group = model->chosen && !model_shows_optimizer(model) ? optimizer_defaults(model->chosen) : NULL;
    json_object_update(group, (json_t *)priming->options);
    json_object_set_new(group, "params", json_array());
    return group;
}

static int prime_into(struct primer *primer, json_t *new_group, struct error *err)
{
    const struct priming *priming = primer->priming;
    if (json_object_size(priming->options) && !new_group)
        return fail(err, EINVAL,
                    "--set is for a checkpoint without an optimizer; edit param_groups.json in a mount instead");
    if (new_group && check_new_group(primer->model->chosen, new_group, err) < 0)
        return -1;
    vec_each (fqn, &priming->fqns)
        if (prime_param(primer, *fqn, err) < 0)
            return -1;
    if (!new_group || !primer->stores)
        return 0;
    /* SGD without momentum has no state that would bring the parameters in, so then the group lists them. */
    for (size_t i = 0; !primer->count && i < priming->fqns.count; i++)
        json_array_append_new(json_object_get(new_group, "params"), json_text(priming->fqns.at[i]));
    json_t *groups = json_pack("[O]", new_group);
    rows_set_groups(primer->overlay, groups);
    json_decref(groups);
    return 0;
}

static int prime_all(struct primer *primer, struct priming *priming, struct error *err)
{
    json_t *group = make_group(primer->model, priming);
    struct pickle *heap = pickle_new();
    if (group)
        primer->asking.new_group = value_from_json(heap, group, true);
    priming->made_group = group != NULL;
    int rc = prime_into(primer, group, err);
    pickle_free(heap);
    json_decref(group);
    return rc;
}

/* It looks first, so that nothing is made on disk where there is nothing to do. */
int change_prime(struct overlay *overlay, struct priming *priming, struct error *err)
{
    struct asking asking = {.state = priming->state, .witnesses = &(struct iter_witnesses){0}};
    struct primer primer = {.overlay = overlay, .model = overlay_model(overlay), .priming = priming, .asking = asking};
    int rc = prime_all(&primer, priming, err);
    model_drop(primer.model);
    if (rc < 0 || priming->dry_run || !(primer.count || (priming->made_group && priming->fqns.count)))
        return rc;
    if (overlay_begin(overlay, err) < 0)
        return -1;
    primer = (struct primer){
        .overlay = overlay, .model = overlay->current, .priming = priming, .asking = asking, .stores = true};
    return overlay_end(overlay, prime_all(&primer, priming, err), err);
}

int change_convert(const struct region *part, struct tensor *value, struct arena *arena, struct region *converted,
                   struct error *err)
{
    struct shape wanted = region_shape(part);
    enum dtype from = value->dtype, to = part->tensor->dtype;
    *converted = region_whole(value);
    if (!shape_equal(&value->shape, &wanted))
        return fail(err, EINVAL, "the value has shape %s, not %s", shape_text(&value->shape).text,
                    shape_text(&wanted).text);
    if (from == to || (DTYPES[from].class == DTYPES[to].class && cast_is_target(dtype_part(to)))) {
        converted->dtype = to;
        return 0;
    }
    double number;
    uint8_t element[16];
    if (part->tensor->shape.ndim > 0 || DTYPES[from].class == CLASS_COMPLEX || DTYPES[from].class == CLASS_PACKED)
        return fail(err, EINVAL, "the value's dtype is %s, which is not cast to %s", dtype_name(from), dtype_name(to));
    if (region_read_number(converted, &number, err) < 0)
        return -1;
    if (!cast_from_double(element, to, number))
        return fail(err, EINVAL, "the value %g does not fit the dtype %s", number, dtype_name(to));
    *converted = region_whole(tensor_constant(arena, to, &wanted, element));
    return 0;
}

static int store_patch(struct overlay *overlay, const char *path, const struct region *part, const char *file,
                       struct error *err)
{
    const struct entry *entry = model_find(overlay->current, path);
    if (!entry || entry->tensor->dtype != part->tensor->dtype ||
        !shape_equal(&entry->tensor->shape, &part->tensor->shape))
        return fail(err, ESTALE, "it was reverted while the value was being written");
    struct primer primer = {.overlay = overlay,
                            .model = overlay->current,
                            .asking.state = entry->state,
                            .written = entry->state,
                            .stores = true};
    struct change over_saved = {.fqn = entry->fqn,
                                .state = entry->state,
                                .dtype = entry->tensor->dtype,
                                .shape = entry->tensor->shape,
                                .is_number = entry->is_number,
                                .base = BASE_SAVED};
    path = entry->change_path ? entry->change_path : entry->path;
    if (model_find(overlay->current->saved, entry->path))
        rows_add_change(overlay, path, &over_saved);
    else if (prime_param(&primer, entry->fqn, err) < 0)
        return -1;
    rows_add_patch(overlay, path, part, file);
    return 0;
}

int change_write(struct overlay *overlay, const char *path, const struct region *part, struct tensor *value,
                 struct error *err)
{
    struct arena arena = {0};
    struct region converted;
    struct data_file file = {0};
    bool is_stored = change_convert(part, value, &arena, &converted, err) == 0 &&
                     write_data(overlay, &converted, region_real_count(part), &file, err) == 0 &&
                     overlay_begin(overlay, err) == 0 &&
                     overlay_end(overlay, store_patch(overlay, path, part, file.name, err), err) == 0;
    data_close(overlay, &file, is_stored);
    arena_free(&arena);
    return is_stored ? 0 : -1;
}

/* Tools such as jq write 1.0 as 1, and an optimizer may mind. */
static void keep_reals(json_t *now, const json_t *before)
{
    const char *key;
    json_t *member;
    size_t i;
    json_array_foreach (now, i, member) {
        if (json_is_integer(member) && json_is_real(json_array_get(before, i)))
            json_array_set_new(now, i, json_real(json_number_value(member)));
        else
            keep_reals(member, json_array_get(before, i));
    }
    json_object_foreach (now, key, member) {
        if (json_is_integer(member) && json_is_real(json_object_get(before, key)))
            json_object_set_new(now, key, json_real(json_number_value(member)));
        else
            keep_reals(member, json_object_get(before, key));
    }
}

static int check_members(const struct model *model, const json_t *group, size_t number, struct map *seen,
                         struct error *err)
{
    const json_t *names = json_object_get(group, "params"), *name;
    size_t i;
    if (!json_is_array(names))
        return fail(err, EINVAL, "group %zu has no list of `params`", number);
    json_array_foreach (names, i, name) {
        const char *fqn = json_string_value(name);
        const struct param *param = fqn ? model_param(model, fqn) : NULL;
        if (!param || value_kind(param_details(param)->extra_state) != VALUE_ABSENT)
            return fail(err, EINVAL, "group %zu lists %s, which is no parameter's name", number,
                        fqn ? fqn : "something");
        if (map_get(seen, param->fqn))
            return fail(err, EINVAL, "%s is listed twice", fqn);
        map_put(seen, param->fqn, param);
    }
    return 0;
}

int change_check_groups(const struct model *model, json_t *groups, struct error *err)
{
    struct map seen = {0};
    json_t *before = groups_to_json(model);
    int rc = json_is_array(groups) ? 0 : fail(err, EINVAL, "it must be a list of groups");
    for (size_t g = 0; rc == 0 && g < json_array_size(groups); g++) {
        const json_t *group = json_array_get(groups, g);
        rc = check_members(model, group, g, &seen, err) < 0 ? -1 : check_options(group, json_array_get(before, 0), err);
    }
    keep_reals(groups, before);
    json_decref(before);
    map_free(&seen);
    return rc;
}

int change_groups(struct overlay *overlay, json_t *groups, struct error *err)
{
    if (overlay_begin(overlay, err) < 0)
        return -1;
    int rc = groups ? change_check_groups(overlay->current, groups, err) : 0;
    rows_set_groups(overlay, groups);
    return overlay_end(overlay, rc, err);
}

int change_revert(struct overlay *overlay, const strings *paths, struct error *err)
{
    if (overlay_begin(overlay, err) < 0)
        return -1;
    struct map dropped = {0};
    vec_each (path, paths) {
        const struct entry *entry = model_find(overlay->current, *path);
        entry =
            entry && entry->is_master ? param_state(model_param_at(overlay->current, entry->number), MASTER) : entry;
        if (entry && entry->changed_ns && !entry->change_path) {
            map_free(&dropped);
            return overlay_end(
                overlay,
                fail(err, EACCES, "%s: is part of an edit; `ckptfs revert --last` undoes the last one", entry->path),
                err);
        }
        if (!entry || !entry->change_path)
            continue;
        map_put(&dropped, entry->change_path, entry);
        rows_drop(overlay, entry->change_path);
    }
    int count = (int)dropped.count;
    map_free(&dropped);
    return overlay_end(overlay, count, err);
}
