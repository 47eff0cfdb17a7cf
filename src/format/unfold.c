#include "format/unfold.h"

#include "base/checked.h"
#include "base/threads.h"
#include "format/claims.h"
#include "format/placed.h"

enum { MARK_SEARCHED = MARK_FIRST_FREE, MARK_OPENS = 2 * MARK_FIRST_FREE, MARK_UNFOLDED = 4 * MARK_FIRST_FREE };

void unfolder_begin(struct unfolder *unfolder, struct saved *saved, struct torchsave *save, int rank)
{
    *unfolder = (struct unfolder){saved, save, rank};
    pickle_walk_begin(&unfolder->walk, save->pickle, save->window.file->name);
}

void unfolder_end(struct unfolder *unfolder)
{
    pickle_walk_end(&unfolder->walk);
}

/* Whether the value holds a tensor or an optimizer's groups. The answer is kept, so that sharing costs nothing. */
static bool opens(struct unfolder *unfolder, struct value value, int depth)
{
    enum value_kind kind = value_kind(value);
    if (kind < VALUE_TUPLE || kind == VALUE_GLOBAL || depth > MAX_NESTING)
        return false;
    uint8_t *mark = &unfolder->walk.marks[value_slot(value)];
    if (*mark & MARK_SEARCHED)
        return *mark & MARK_OPENS;
    *mark |= MARK_SEARCHED;
    bool found = placed_is_tensor(value) || value_is_a(value, "_rebuild_meta_tensor_no_storage") ||
                 value_is_sequence(value_get(value, "param_groups"));
    if (kind == VALUE_OBJECT && !found)
        found = opens(unfolder, value_state(value), depth + 1) || opens(unfolder, value_arguments(value), depth + 1);
    for (size_t i = 0; !found && i < value_length(value); i++)
        found = opens(unfolder, value_at(value, i), depth + 1);
    *mark |= found ? MARK_OPENS : 0;
    return found;
}

static int unfold_at(struct unfolder *unfolder, struct value value, struct item *item, int depth, struct error *err);

static int unfold_child(struct unfolder *unfolder, struct value value, struct item *parent, const char *name, int depth,
                        struct error *err)
{
    if (strlen(name) > MAX_KEY_BYTES)
        return fail_file(err, PAST_LIMIT, unfolder->walk.name, "a key is past the limit of %d bytes", MAX_KEY_BYTES);
    return unfold_at(unfolder, value, saved_child(unfolder->saved, parent, name), depth + 1, err);
}

static bool is_listed(const char *name, const char *const *list)
{
    while (list && *list && !text_is(*list, name))
        list++;
    return list && *list;
}

static int unfold_members(struct unfolder *unfolder, struct value value, const char *const *skipped, struct item *item,
                          int depth, struct error *err)
{
    struct buffer name = {0};
    bool is_dict = value_is_dict(value);
    int rc = saved_check_keys(value_length(value), unfolder->walk.name, err);
    for (size_t i = 0; rc == 0 && i < value_length(value); i++) {
        name.length = 0;
        item->is_list = !is_dict;
        item->has_odd_keys |= is_dict && !value_string(value_key(value, i));
        if (is_dict && placed_is_tensor(value_key(value, i))) /* as text, all tensors look alike */
            buffer_printf(&name, "(key %zu)", i);
        else if (is_dict)
            rc = pickle_key_text(&unfolder->walk, value_key(value, i), depth, &name, err);
        else
            buffer_int(&name, (int64_t)i);
        if (rc == 0 && !is_listed(buffer_text(&name), skipped))
            rc = unfold_child(unfolder, value_at(value, i), item, buffer_text(&name), depth, err);
    }
    buffer_free(&name);
    return rc;
}

static bool is_module(struct value value)
{
    return value_is_dict(value_field(value, "_modules")) && value_is_dict(value_field(value, "_parameters"));
}

/* A pickled nn.Module unfolds into the keys of its state_dict(). */
static int unfold_module(struct unfolder *unfolder, struct value module, const char *prefix, struct item *item,
                         int depth, struct error *err)
{
    static const char *const tables[] = {"_parameters", "_buffers", "_modules"};
    for (size_t t = 0; t < COUNT_OF(tables); t++) {
        struct value table = value_field(module, tables[t]);
        for (size_t i = 0; i < value_length(table); i++) {
            const char *key = value_string(value_key(table, i));
            struct value member = value_at(table, i);
            if (pickle_walk_step(&unfolder->walk, 1 + (strlen(prefix) + (key ? strlen(key) : 0)) / 16, depth, err) < 0)
                return -1;
            if (!key || !value_is_set(member))
                continue;
            char *name = xformat("%s%s%s", prefix, key, is_module(member) ? "." : "");
            int rc = is_module(member) ? unfold_module(unfolder, member, name, item, depth + 1, err)
                                       : unfold_child(unfolder, member, item, name, depth, err);
            free(name);
            if (rc < 0)
                return -1;
        }
    }
    return 0;
}

static int unfold_object(struct unfolder *unfolder, struct value object, struct item *item, int depth,
                         struct error *err)
{
    struct value arguments = value_arguments(object), state = value_state(object);
    if (is_module(object))
        return unfold_module(unfolder, object, "", item, depth, err);
    if (value_length(object))
        return unfold_members(unfolder, object, NULL, item, depth, err);
    claim_value(unfolder->saved, saved_child(unfolder->saved, item, "$class"), unfolder->rank,
                json_text(value_class(object)));
    if (value_length(arguments) && unfold_child(unfolder, arguments, item, "$args", depth, err) < 0)
        return -1;
    return value_is_set(state) ? unfold_child(unfolder, state, item, "$state", depth, err) : 0;
}

/* One that does not fit its storage costs only itself. */
static int unfold_tensor(struct unfolder *unfolder, struct value value, struct item *item, struct error *err)
{
    struct saved *saved = unfolder->saved;
    if (placed_claim(saved, item, unfolder->rank, unfolder->save, value, err) < 0) {
        if (err->code == PAST_LIMIT)
            return -1;
        struct buffer key = {0};
        item_dotted(item, NULL, &key);
        error_append(err, " (the key is '%s')", buffer_text(&key));
        saved_note_loss(saved, err);
        item->lost = true;
        buffer_free(&key);
    }
    return 0;
}

static bool is_quantized(struct value value)
{
    return value_is_a(torchsave_unwrap(value, NULL), "_rebuild_qtensor") && placed_is_tensor(value);
}

/* Sparse, quantized, on the meta device, of a dtype that is not known, or of a subclass that keeps its data its own
 * way. */
static bool is_unusual_tensor(struct value value)
{
    const char *class = value_class(value);
    return (text_after(class, "torch._utils._rebuild") || text_after(class, "torch._tensor._rebuild")) &&
           (is_quantized(value) || !placed_is_tensor(value));
}

static void note_unusual_tensor(struct unfolder *unfolder, struct value value, const struct item *item)
{
    struct buffer key = {0};
    item_dotted(item, NULL, &key);
    problems_add(
        unfolder->saved->problems, PROBLEM_NOTE,
        "%s: is not a dense tensor of a known dtype (%s), so what was saved of it is under extra/", buffer_text(&key),
        text_last(value_class(torchsave_unwrap(value, NULL)) ? value_class(torchsave_unwrap(value, NULL)) : "", '.'));
    buffer_free(&key);
}

/* An optimizer's table of states opens even without a tensor, since its entries may be plain numbers. */
static bool is_state_table(const struct item *item, struct value value)
{
    bool below_state = item->parent && text_is(item->parent->name, "state");
    return value_is_dict(value) && value_length(value) && (text_is(item->name, "state") || below_state);
}

static int unfold_at(struct unfolder *unfolder, struct value value, struct item *item, int depth, struct error *err)
{
    struct saved *saved = unfolder->saved;
    if (pickle_walk_step(&unfolder->walk, 4, depth, err) < 0 ||
        saved_check_size(saved, 1, unfolder->walk.name, err) < 0)
        return -1;
    if (is_unusual_tensor(value))
        note_unusual_tensor(unfolder, value, item);
    if (is_quantized(value)) /* its integers alone would pass for its values */
        return unfold_tensor(unfolder, value, saved_child(saved, item, "int_repr"), err) < 0
                   ? -1
                   : unfold_child(unfolder, value_at(value_arguments(torchsave_unwrap(value, NULL)), 4), item,
                                  "quantizer", depth, err);
    if (placed_is_tensor(value))
        return unfold_tensor(unfolder, value, item, err);
    uint8_t *mark = &unfolder->walk.marks[value_slot(value)];
    bool is_object = value_kind(value) == VALUE_OBJECT;
    bool again =
        *mark & MARK_ON_PATH || (is_object && *mark & MARK_UNFOLDED && !value_length(value) && !is_module(value));
    if (again || !(opens(unfolder, value, depth) || is_state_table(item, value))) {
        json_t *shown = pickle_to_json(&unfolder->walk, value, depth, err);
        if (shown)
            claim_value(saved, item, unfolder->rank, shown);
        return shown ? 0 : -1;
    }
    *mark |= MARK_ON_PATH | MARK_UNFOLDED | MARK_SHOWN;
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
    return (struct torch_file){{window_whole(file)}, rank};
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
        zip_locate(&opening->save.zip, &opening->save.zip.entries.at[i], &located, ignored); /* while in parallel */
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
