#include "format/unfold.h"

#include <stdio.h>

#include "base/checked.h"
#include "base/threads.h"
#include "base/unicode.h"
#include "codec/ndarray.h"
#include "format/claims.h"
#include "format/module.h"
#include "format/placed.h"
#include "format/subclass.h"

/* A search that takes all NumPy arrays for tensors keeps its answers in the next two bits. */
enum { MARK_SEARCHED = MARK_FIRST_FREE, MARK_OPENS = 2 * MARK_FIRST_FREE, ALL_ARRAYS_SHIFT = 2 };

static const char *const MODEL_KEYS[] = {"model",   "*state_dict", "model_state", "model_weights", "module", "net",
                                         "network", "weights",     "params",      "blobs",         NULL};

void unfolder_begin(struct unfolder *unfolder, struct saved *saved, struct torchsave *save, int rank)
{
    *unfolder = (struct unfolder){.saved = saved, .save = save, .rank = rank};
    pickle_walk_begin(&unfolder->walk, save->pickle, save->window.file->name, saved->values);
}

void unfolder_end(struct unfolder *unfolder)
{
    pickle_walk_end(&unfolder->walk);
}

/* A NumPy array may be a weight, or a setting such as a generator's state, which is better kept as a value. It is a
 * tensor if it is large, if its key is dotted, or if it is a member of a dict that `all_arrays` says is a state dict.
 */
static bool is_array_tensor(struct unfolder *unfolder, struct value value, const char *key, bool all_arrays)
{
    struct array array;
    if (!ndarray_is(value) || !torchsave_ndarray(unfolder->save, value, &array))
        return false;
    bool is_weight = key && (all_arrays || strchr(key, '.')) && !text_has_suffix(key, "_extra_state");
    return is_weight || ndarray_is_large(value);
}

/* Whether the value holds a tensor or an optimizer's groups. The answer is kept, so that sharing costs nothing. */
static bool opens(struct unfolder *unfolder, struct value value, bool all_arrays, int depth)
{
    enum value_kind kind = value_kind(value);
    if (kind < VALUE_TUPLE || kind == VALUE_GLOBAL || depth > MAX_NESTING)
        return false;
    uint8_t *mark = &unfolder->walk.marks[value_slot(value)];
    int shift = all_arrays ? ALL_ARRAYS_SHIFT : 0;
    if (*mark & MARK_SEARCHED << shift)
        return *mark & MARK_OPENS << shift;
    *mark |= (uint8_t)(MARK_SEARCHED << shift);
    bool found = placed_is_tensor(value) || value_is_a(value, "_rebuild_meta_tensor_no_storage") ||
                 value_is_sequence(value_get(value, "param_groups")) || is_array_tensor(unfolder, value, NULL, false);
    if (kind == VALUE_OBJECT && !found)
        found = opens(unfolder, value_state(value), false, depth + 1) ||
                opens(unfolder, value_arguments(value), false, depth + 1);
    for (size_t i = 0; !found && i < value_length(value); i++) {
        struct value member = value_at(value, i);
        found =
            opens(unfolder, member, all_arrays, depth + 1) ||
            (ndarray_is(member) && is_array_tensor(unfolder, member, value_string(value_key(value, i)), all_arrays));
    }
    *mark |= (uint8_t)(found ? MARK_OPENS << shift : 0);
    return found;
}

bool unfolder_holds_tensor(struct unfolder *unfolder, struct value value, int depth)
{
    return opens(unfolder, value, false, depth);
}

/* Whether every NumPy array in a dict at this item is a tensor. It is so in a model, in a parameter's states, and in a
 * model's or optimizer's file that has no other tensors. DCP's bytes items have keys, and stay values. */
static bool takes_all_arrays(const struct unfolder *unfolder, const struct item *item)
{
    if (!pickle_has_numpy(unfolder->save->pickle))
        return false;
    bool is_model = item->parent && text_is(item->parent->name, "state");
    for (; item->parent; item = item->parent) {
        if (item->key || text_has_suffix(item->name, "_extra_state"))
            return false;
        is_model |= text_matches_any(item->name, MODEL_KEYS);
    }
    return is_model || (!item->is_side_root && pickle_persistent_count(unfolder->save->pickle) == 0);
}

static bool text_is_utf8(const char *text)
{
    for (size_t left = strlen(text), size; left; text += size, left -= size)
        if ((size = (uint8_t)*text < 0x80 ? 1 : text_utf8_length(text, left)) == 0)
            return false;
    return true;
}

static int check_name(const struct unfolder *unfolder, const char *name, struct error *err)
{
    if (strlen(name) > MAX_KEY_BYTES)
        return fail_file(err, PAST_LIMIT, unfolder->walk.name, "a key is past the limit of %d bytes", MAX_KEY_BYTES);
    return 0;
}

int unfold_child(struct unfolder *unfolder, struct value value, struct item *parent, const char *name, int depth,
                 struct error *err)
{
    if (check_name(unfolder, name, err) < 0)
        return -1;
    return unfold_at(unfolder, value, saved_child(unfolder->saved, parent, name), depth + 1, err);
}

static int claim_copy(struct unfolder *unfolder, struct value value, struct item *item, int depth, struct error *err)
{
    struct value copy = claims_first_value(item);
    if (pickle_walk_copy(&unfolder->walk, value, depth, &copy, err) < 0)
        return -1;
    claim_value(unfolder->saved, item, unfolder->rank, copy.ref ? copy : value_new_none(unfolder->saved->values));
    return 0;
}

static bool is_listed(const char *name, const char *const *list)
{
    while (list && *list && !text_is(*list, name))
        list++;
    return list && *list;
}

/* Appends the name of a container's member, and gives its key or position unless that is the same text. */
static int name_member(struct unfolder *unfolder, struct value container, size_t index, int depth, struct buffer *name,
                       struct value *key, struct error *err)
{
    struct value given = value_key(container, index);
    const char *text = value_string(given);
    if (!value_is_dict(container)) {
        buffer_int(name, (int64_t)index);
        *key = value_new_int(unfolder->saved->values, (int64_t)index);
    } else if (placed_is_tensor(given)) { /* As text, all tensors look alike. */
        buffer_printf(name, "(key %zu)", index);
        *key = value_new_opaque(unfolder->saved->values, "a tensor as a key");
    } else if (text && text_is_utf8(text)) {
        buffer_puts(name, text);
        return pickle_walk_step(&unfolder->walk, value_show_cost(given), depth, err);
    } else if (pickle_walk_copy(&unfolder->walk, given, depth, key, err) == 0) {
        value_key_text(name, *key);
    } else {
        return -1;
    }
    return 0;
}

/* Keys such as 1 and "1" have one name, so the later one's is lengthened. */
static struct item *member_item(struct unfolder *unfolder, struct item *parent, size_t index, struct buffer *name,
                                struct value key, const struct map *taken)
{
    struct saved *saved = unfolder->saved;
    struct item *item = saved_find(saved, parent, buffer_text(name));
    if (item && map_get(taken, item->name) && !value_equal(item->saved_name, key)) {
        key = key.ref ? key : value_new_string(saved->values, buffer_text(name));
        buffer_printf(name, " (key %zu)", index);
        item = saved_find(saved, parent, buffer_text(name));
    }
    if (!item) {
        item = saved_child(saved, parent, buffer_text(name));
        item->saved_name = key;
    }
    return item;
}

static bool has_only_text_keys(struct value value)
{
    for (size_t i = 0; value_is_dict(value) && i < value_length(value); i++)
        if (!value_string(value_key(value, i)))
            return false;
    return true;
}

static bool has_tensor_member(struct value value)
{
    for (size_t i = 0; i < value_length(value); i++)
        if (placed_is_tensor(value_at(value, i)))
            return true;
    return false;
}

static int unfold_tensor(struct unfolder *unfolder, struct value value, struct item *item, struct error *err)
{
    if (saved_check_size(unfolder->saved, 1, unfolder->walk.name, err) < 0)
        return -1;
    if (placed_claim(unfolder->saved, item, unfolder->rank, unfolder->save, value, err) < 0)
        return unfolder_note_loss(unfolder, item, err);
    return 0;
}

static int unfold_members(struct unfolder *unfolder, struct value value, const char *const *skipped, struct item *item,
                          int depth, struct error *err)
{
    if (saved_check_keys(value_length(value), unfolder->walk.name, err) < 0)
        return -1;
    if (!item->container.ref && (value_class(value) || value_is_sequence(value)))
        item->container = copier_like(&unfolder->walk.copier, value, NULL, 0);
    struct buffer name = {0};
    struct map taken = {0};
    bool may_clash = !has_only_text_keys(value);
    bool may_have_arrays = value_is_dict(value) && pickle_has_numpy(unfolder->save->pickle);
    bool all_arrays = may_have_arrays && (takes_all_arrays(unfolder, item) || has_tensor_member(value));
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < value_length(value); i++) {
        struct value key = {0};
        name.length = 0;
        if (name_member(unfolder, value, i, depth, &name, &key, err) < 0 ||
            check_name(unfolder, buffer_text(&name), err) < 0) {
            rc = -1;
        } else if (!is_listed(buffer_text(&name), skipped)) {
            struct item *child = member_item(unfolder, item, i, &name, key, &taken);
            if (may_clash)
                map_put(&taken, child->name, child);
            rc = may_have_arrays && is_array_tensor(unfolder, value_at(value, i), child->name, all_arrays)
                     ? unfold_tensor(unfolder, value_at(value, i), child, err)
                     : unfold_at(unfolder, value_at(value, i), child, depth + 1, err);
        }
    }
    map_free(&taken);
    buffer_free(&name);
    return rc;
}

/* A pickled optimizer keys its states by its parameters. Each key becomes the id that state_dict() would give it. */
static void number_state_keys(struct unfolder *unfolder, struct value state, const struct item *item)
{
    struct saved *saved = unfolder->saved;
    struct value groups = value_get(state, "param_groups"), table = value_get(state, "state");
    struct map by_parameter = {0};
    char name[32];
    size_t index = 0;
    item_each (states, saved_find(saved, item, "state")) {
        struct value key = value_key(table, index++);
        if (placed_is_tensor(key))
            map_put(&by_parameter, arena_format(&saved->arena, "%zu", value_slot(key)), states);
    }
    int64_t id = 0;
    for (size_t g = 0; by_parameter.count && g < value_length(groups); g++) {
        struct value parameters = value_get(value_at(groups, g), "params");
        for (size_t i = 0; i < value_length(parameters); i++, id++) {
            snprintf(name, sizeof name, "%zu", value_slot(value_at(parameters, i)));
            struct item *states = map_get(&by_parameter, name);
            if (states)
                states->saved_name = value_new_int(saved->values, id);
        }
    }
    map_free(&by_parameter);
}

static int unfold_object(struct unfolder *unfolder, struct value object, struct item *item, int depth,
                         struct error *err)
{
    struct value arguments = value_arguments(object), state = value_state(object);
    if (module_is(unfolder, object))
        return module_unfold(unfolder, object, item, depth, err);
    if (value_length(object) && !value_is_a(object, "Counter") && !value_is_a(object, "frozenset"))
        return unfold_members(unfolder, object, NULL, item, depth, err);
    struct saved *saved = unfolder->saved;
    const char *class = value_class(object);
    struct item *named = saved_child(saved, item, "$class");
    struct value name = claims_first_value(named);
    if (!name.ref || !text_is(value_string(name), class))
        name = class ? value_new_string(saved->values, class) : value_new_none(saved->values);
    claim_value(saved, named, unfolder->rank, name);
    if (!item->container.ref)
        item->container = value_new_opaque(saved->values, class ? class : "an object");
    if (value_length(arguments) && unfold_child(unfolder, arguments, item, "$args", depth, err) < 0)
        return -1;
    if (value_is_set(state) && unfold_child(unfolder, state, item, "$state", depth, err) < 0)
        return -1;
    number_state_keys(unfolder, state, saved_find(saved, item, "$state"));
    return 0;
}

int unfolder_note_loss(struct unfolder *unfolder, struct item *item, struct error *err)
{
    if (err->code == PAST_LIMIT)
        return -1;
    struct buffer key = {0};
    item_dotted(item, NULL, &key);
    error_append(err, " (the key is '%s')", buffer_text(&key));
    saved_note_loss(unfolder->saved, err);
    item->lost = true;
    buffer_free(&key);
    return 0;
}

static bool is_quantized(struct value value)
{
    return value_is_a(torchsave_unwrap(value, NULL), "_rebuild_qtensor") && placed_is_tensor(value);
}

/* Its integers alone would pass for its values, so they get a name of their own. */
static int unfold_quantized(struct unfolder *unfolder, struct value value, struct item *item, int depth,
                            struct error *err)
{
    if (!item->container.ref)
        item->container = value_new_opaque(unfolder->saved->values, "a quantized tensor");
    if (unfold_tensor(unfolder, value, saved_child(unfolder->saved, item, "int_repr"), err) < 0)
        return -1;
    return unfold_child(unfolder, value_at(value_arguments(torchsave_unwrap(value, NULL)), 4), item, "quantizer", depth,
                        err);
}

/* Returns the function that would make a tensor which is sparse, quantized, on the meta device, of a dtype that is not
 * known, or of a subclass with a state of its own design. Returns NULL for any other value. */
static const char *unusual_tensor(struct value value)
{
    const char *class = value_class(torchsave_unwrap(value, NULL));
    bool is_tensor = text_after(class, "torch._utils._rebuild") || text_after(class, "torch._tensor._rebuild");
    return is_tensor && (is_quantized(value) || !placed_is_tensor(value)) ? text_last(class, '.') : NULL;
}

/* An optimizer's table of states opens even without a tensor, since its entries may be plain numbers. */
static bool is_state_table(const struct item *item, struct value value)
{
    bool below_state = item->parent && text_is(item->parent->name, "state");
    return value_is_dict(value) && value_length(value) && (text_is(item->name, "state") || below_state);
}

int unfold_at(struct unfolder *unfolder, struct value value, struct item *item, int depth, struct error *err)
{
    struct saved *saved = unfolder->saved;
    if (pickle_walk_step(&unfolder->walk, 4, depth, err) < 0 ||
        saved_check_size(saved, 1, unfolder->walk.name, err) < 0)
        return -1;
    if (subclass_is_in_parts(value))
        return subclass_unfold(unfolder, value, NULL, item, depth, err);
    if (unusual_tensor(value))
        saved_note_not_dense(saved, item, unusual_tensor(value));
    if (is_quantized(value))
        return unfold_quantized(unfolder, value, item, depth, err);
    bool all_arrays = takes_all_arrays(unfolder, item);
    if (placed_is_tensor(value) || is_array_tensor(unfolder, value, item->parent ? NULL : item->name, all_arrays))
        return unfold_tensor(unfolder, value, item, err);
    uint8_t *mark = &unfolder->walk.marks[value_slot(value)];
    bool is_object = value_kind(value) == VALUE_OBJECT;
    bool again = *mark & MARK_ON_PATH ||
                 (is_object && *mark & MARK_OPENED && !value_length(value) && !module_is(unfolder, value));
    if (again || !(opens(unfolder, value, all_arrays, depth) || is_state_table(item, value)))
        return claim_copy(unfolder, value, item, depth, err);
    *mark |= MARK_ON_PATH | (is_object ? MARK_OPENED : 0);
    int rc = is_object ? unfold_object(unfolder, value, item, depth, err)
                       : unfold_members(unfolder, value, NULL, item, depth, err);
    *mark &= (uint8_t)~MARK_ON_PATH;
    return rc;
}

int unfold(struct unfolder *unfolder, struct value value, struct item *item, struct error *err)
{
    return unfold_at(unfolder, value, item, 0, err);
}

int unfold_except(struct unfolder *unfolder, struct value dict, const char *const *skipped, struct item *item,
                  struct error *err)
{
    return unfold_members(unfolder, dict, skipped, item, 0, err);
}

struct torch_file torch_file_of(struct file *file, int rank)
{
    return (struct torch_file){.bytes = {.window = window_whole(file)}, .rank = rank};
}

struct opening {
    struct torch_file *file;
    struct torchsave save;
    int rc;
    struct error err;
};

static int open_one(void *context, size_t index, size_t worker, struct error *ignored)
{
    (void)worker;
    struct opening *opening = (struct opening *)context + index;
    const struct packed *bytes = &opening->file->bytes;
    bool whole_file = bytes->window.offset == 0 && (int64_t)bytes->window.length == bytes->window.file->stamp.size;
    opening->rc = torchsave_open(&opening->save, *bytes, whole_file && !bytes->packing, &opening->err);
    struct packed located;
    for (size_t i = 0; opening->rc == 0 && storage_is_slow() && i < opening->save.zip.entries.count; i++)
        zip_locate(&opening->save.zip, &opening->save.zip.entries.at[i], &located,
                   ignored); /* It is cheaper here, in parallel. */
    return 0;
}

static int use_one(struct saved *saved, struct opening *opening, torch_file_user *use, void *context, size_t index)
{
    struct unfolder unfolder;
    unfolder_begin(&unfolder, saved, &opening->save, opening->file->rank);
    int rc = use(context, index, &unfolder, &opening->err);
    unfolder_end(&unfolder);
    opening->file->used = rc == 0;
    if (rc != 0 || !opening->save.damage)
        return rc;
    opening->err = *opening->save.damage;
    opening->err.code = EIO;
    return -1;
}

int unfold_each(struct saved *saved, struct torch_file *files, size_t count, torch_file_user *use, void *context,
                struct error *err)
{
    struct opening *batch = xcalloc(IO_THREADS, sizeof *batch);
    int rc = 0;
    for (size_t first = 0, size; rc == 0 && first < count; first += size) {
        size = min_u64(min_u64(4 * storage_width(), IO_THREADS), count - first);
        for (size_t i = 0; i < size; i++)
            batch[i] = (struct opening){.file = &files[first + i]};
        parallel_for(size, storage_width(), open_one, batch, err);
        for (struct opening *opening = batch; opening < batch + size; opening++) {
            size_t index = first + (size_t)(opening - batch);
            if (rc == 0 && opening->rc == 0)
                opening->rc = use_one(saved, opening, use, context, index);
            files[index].lost = opening->rc < 0;
            if (rc == 0 && opening->rc < 0 && opening->err.code == PAST_LIMIT)
                rc = fail(err, PAST_LIMIT, "%s", opening->err.text);
            else if (opening->rc < 0)
                saved_note_loss(saved, &opening->err);
            torchsave_close(&opening->save);
        }
    }
    free(batch);
    return rc;
}
