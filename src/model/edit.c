#include "model/edit.h"

#include <assert.h>

#include "base/checked.h"
#include "codec/pickle_build.h"
#include "model/builder.h"
#include "model/masters.h"
#include "model/quantized.h"
#include "tensor/cast.h"
#include "tensor/derive.h"

/* A primed parameter that joins the optimizer comes after all that were saved. */
#define FIRST_JOINED_POSITION ((int64_t)1 << 40)

struct editor {
    struct builder builder;
    struct problems *notes;
    bool borrows;     /* its records point into the base */
    bool names_moved; /* some record was renamed or dropped */
    bool replans, replans_all;
    struct quantization quantization; /* during a cast */
};

/* Edits of every parameter. */

/* Gives what takes an entry's place: the entry itself, a changed copy, or NULL to drop it. */
typedef const struct entry *entry_edit(struct editor *editor, const struct edit *edit, const struct entry *entry);

/* Gives a copy of the parameter with its entries edited, or NULL if none of them changes. */
static struct param *edit_entries(struct editor *editor, const struct edit *edit, const struct param *param,
                                  entry_edit *change)
{
    struct param *copy = NULL;
    size_t kept = 0;
    const struct entry *weight = param->weight ? change(editor, edit, param->weight) : NULL;
    if (weight != param->weight) {
        copy = builder_copy_param(&editor->builder, param, 0);
        copy->weight = weight;
    }
    for (size_t i = 0; i < param->state_count + param->missing_count; i++) {
        const struct entry *state = change(editor, edit, param->states[i]);
        if (!copy && state != param->states[i])
            copy = builder_copy_param(&editor->builder, param, 0);
        if (copy && state)
            copy->states[kept] = state;
        else if (copy)
            --*(i < param->state_count ? &copy->state_count : &copy->missing_count);
        kept += state != NULL;
    }
    return copy;
}

static void edit_all_entries(struct editor *editor, const struct edit *edit, entry_edit *change)
{
    model_each_param (param, editor->builder.model) {
        const struct param *copy = edit_entries(editor, edit, param, change);
        if (copy)
            builder_put_param(&editor->builder, param->number, copy);
    }
}

static bool filter_keeps(const struct edit *edit, const char *path)
{
    return (!edit->filter.only->count || globs_match(edit->filter.only, path)) && !globs_match(edit->filter.skip, path);
}

static const struct entry *filter_entry(struct editor *editor, const struct edit *edit, const struct entry *entry)
{
    (void)editor;
    return filter_keeps(edit, entry->path) ? entry : NULL;
}

/* A glob that matches nothing is far more often a slip than a wish. */
static void note_idle_globs(struct editor *editor, const char *term, const strings *globs)
{
    entry_list entries = {0};
    model_entries(editor->builder.model, &entries);
    vec_each (glob, globs) {
        bool used = false;
        vec_each (entry, &entries)
            used = used || glob_matches(*glob, (*entry)->path);
        if (!used)
            problems_add(editor->notes, PROBLEM_NOTE,
                         "%s=%s matches nothing; it is matched against whole paths, such as model/<fqn>", term, *glob);
    }
    vec_free(&entries);
}

/* A parameter stays unless the filter has taken all that there was of it. One that had no entry goes by its path. */
static bool keeps_param(const struct edit *edit, const struct param *before, const struct param *after)
{
    if (after->weight || after->state_count)
        return true;
    if (before->weight || before->state_count)
        return after->missing_count > 0;
    struct arena arena = {0};
    bool is_of_model = value_kind(param_details(before)->extra_state) != VALUE_ABSENT;
    bool kept = filter_keeps(edit, is_of_model ? path_of_weight(&arena, before->fqn)
                                               : path_of_state(&arena, before->fqn, NULL));
    arena_free(&arena);
    return kept;
}

static int apply_filter(struct editor *editor, const struct edit *edit, struct error *err)
{
    (void)err;
    struct builder *builder = &editor->builder;
    if (editor->notes) {
        note_idle_globs(editor, "only", edit->filter.only);
        note_idle_globs(editor, "skip", edit->filter.skip);
    }
    model_each_param (param, builder->model) {
        const struct param *copy = edit_entries(editor, edit, param, filter_entry);
        if (!keeps_param(edit, param, copy ? copy : param))
            builder_put_param(builder, param->number, NULL);
        else if (copy)
            builder_put_param(builder, param->number, copy);
    }
    for (int64_t number = 0; (size_t)number < builder->model->extras.count; number++) {
        const struct entry *extra = model_extra_at(builder->model, number);
        if (extra && !filter_keeps(edit, extra->path))
            builder_put_extra(builder, number, NULL);
    }
    builder->model->is_filtered = editor->names_moved = true;
    builder->model->lacks_groups |= edit->filter.only->count || globs_match(edit->filter.skip, "optim/");
    return 0;
}

static const struct renaming *renaming_for(const struct edit *edit, const char *fqn)
{
    for (size_t i = 0; i < edit->renamings.count && !fqn_is_id(fqn); i++)
        if (text_after(fqn, edit->renamings.at[i].from))
            return &edit->renamings.at[i];
    return NULL;
}

static const struct entry *copy_entry(struct editor *editor, const struct edit *edit, const struct entry *entry)
{
    (void)edit;
    return builder_copy_entry(&editor->builder, entry);
}

static void rename_param(struct editor *editor, const struct param *param, const char *fqn)
{
    struct builder *builder = &editor->builder;
    struct param *copy = edit_entries(editor, NULL, param, copy_entry);
    copy = copy ? copy : builder_copy_param(builder, param, 0);
    param_set_fqn(copy, fqn, builder->arena);
    copy->addable = NULL;
    for (size_t i = 0; i <= copy->state_count + copy->missing_count; i++) {
        struct entry *entry = (struct entry *)(i ? copy->states[i - 1] : copy->weight);
        if (!entry)
            continue;
        entry->fqn = fqn;
        entry->path = i ? path_of_state(builder->arena, fqn, entry->state) : path_of_weight(builder->arena, fqn);
    }
    builder_put_param(builder, param->number, copy);
}

static const char *renamed(struct arena *arena, const struct renaming *renaming, const char *name)
{
    return renaming ? arena_format(arena, "%s%s", renaming->to, name + strlen(renaming->from)) : name;
}

/* A module is renamed as the names in it are, which start with its own and a dot. */
static void rename_modules(struct builder *builder, const struct edit *edit)
{
    struct pickle *heap = builder_heap(builder);
    struct value before = builder->model->module_metadata;
    VEC(struct value) items = {0};
    for (size_t i = 0; i < value_length(before); i++) {
        const char *module = value_string(value_key(before, i));
        const char *prefix = arena_format(builder->arena, "%s%s", module, *module ? "." : "");
        prefix = renamed(builder->arena, renaming_for(edit, prefix), prefix);
        size_t length = strlen(prefix) - text_has_suffix(prefix, ".");
        vec_push(&items, value_new_bytes(heap, VALUE_STRING, prefix, length));
        vec_push(&items, value_at(before, i));
    }
    if (value_is_set(before))
        builder->model->module_metadata = value_new_like(heap, before, items.at, items.count);
    vec_free(&items);
}

static int apply_rename(struct editor *editor, const struct edit *edit, struct error *err)
{
    struct builder *builder = &editor->builder;
    bool *used = arena_alloc(builder->arena, edit->renamings.count, sizeof *used);
    model_each_param (param, builder->model) {
        const struct renaming *renaming = renaming_for(edit, param->fqn);
        if (!renaming)
            continue;
        used[renaming - edit->renamings.at] = true;
        rename_param(editor, param, renamed(builder->arena, renaming, param->fqn));
    }
    for (size_t i = 0; editor->notes && i < edit->renamings.count; i++)
        if (!used[i])
            problems_add(editor->notes, PROBLEM_NOTE,
                         "rename=%s:%s matches nothing; FROM must be the start of a name under model/ or optim/",
                         edit->renamings.at[i].from, edit->renamings.at[i].to);
    rename_modules(builder, edit);
    builder->model->is_renamed = true;
    editor->names_moved = false;
    const char *repeated = builder_index_names(builder);
    return repeated ? fail(err, ENOENT, "rename gives two parameters the name %s", repeated) : 0;
}

static const struct entry *cast_entry(struct editor *editor, const struct edit *edit, const struct entry *entry)
{
    struct arena *arena = editor->builder.arena;
    const struct quantized *rule = entry->is_master ? NULL : quantization_of(&editor->quantization, entry);
    bool is_single = entry->state && (entry->tensor->shape.ndim == 0 || entry->form == FORM_SCALAR);
    if (rule && rule->action != QUANTIZED_SCALE)
        return rule->action == QUANTIZED_KEEP ? entry : NULL;
    if (is_single || !dtype_is_float(entry->tensor->dtype) || entry->tensor->dtype == edit->dtype)
        return entry;
    struct entry *copy = builder_copy_entry(&editor->builder, entry);
    copy->tensor = rule ? tensor_scaled(arena, entry->tensor, tensor_reshape(arena, rule->scales, &rule->scales_shape),
                                        rule->block, edit->dtype)
                        : tensor_recast(arena, entry->tensor, edit->dtype);
    return copy;
}

/* The scales are looked for in the base, so that they apply even if a filter has kept only the codes. */
static int apply_cast(struct editor *editor, const struct edit *edit, struct error *err)
{
    (void)err;
    struct model *model = editor->builder.model;
    struct quantization *quantization = &editor->quantization;
    quantization_find(quantization, editor->builder.base, edit->dtype);
    edit_all_entries(editor, edit, cast_entry);
    model->scaled_count = quantization->scaled_count;
    model->quantized_count = quantization->kept_count;
    if (editor->notes && quantization->kept_count)
        problems_add(editor->notes, PROBLEM_NOTE,
                     "dtype=%s leaves %zu tensors as they were stored, such as %s, since they are quantized codes or "
                     "the scales of those",
                     dtype_name(edit->dtype), quantization->kept_count, quantization->first_kept);
    quantization_free(quantization);
    return 0;
}

/* Makes a weight that keeps its name and has its master's values. */
static const struct entry *weight_from_master(struct builder *builder, const struct entry *weight,
                                              const struct entry *master)
{
    struct entry *copy = builder_copy_entry(builder, weight);
    copy->tensor = master->tensor;
    copy->stored = master->stored;
    copy->origin = master->origin;
    copy->saved_key = master->saved_key;
    copy->shards = master->shards;
    copy->changed_ns = master->changed_ns;
    copy->change_path = master->change_path;
    copy->is_master = true;
    return copy;
}

static const struct entry *master_entry(struct editor *editor, const struct edit *edit, const struct entry *entry)
{
    (void)edit;
    const struct model *model = editor->builder.model;
    const struct entry *master =
        entry->role == ROLE_MODEL ? param_master(model, model_param_at(model, entry->number)) : NULL;
    return master ? weight_from_master(&editor->builder, entry, master) : entry;
}

static int apply_masters(struct editor *editor, const struct edit *edit, struct error *err)
{
    if (!edit->trusts_masters && masters_check_sample(editor->builder.model, err) < 0)
        return fail(err, ENOENT, "%s; --inexact takes the masters all the same",
                    arena_strdup(editor->builder.arena, err->text));
    edit_all_entries(editor, edit, master_entry);
    return 0;
}

/* A view may have left out or cast a missing state, so the plan gives only the values. */
static int apply_prime(struct editor *editor, const struct edit *edit, struct error *err)
{
    (void)err;
    struct builder *builder = &editor->builder;
    const struct param *param = model_param_at(builder->model, edit->priming.number);
    if (!param->missing_count)
        return 0;
    struct param *copy = builder_copy_param(builder, param, 0);
    for (; copy->missing_count; copy->missing_count--) {
        struct entry *state = builder_copy_entry(builder, copy->states[copy->state_count]);
        vec_each (initial, edit->priming.plan)
            if (text_is(initial->name, state->state) && !(initial->is_master && !param->weight))
                state->tensor = tensor_cast(builder->arena,
                                            initial->is_master ? param->weight->tensor
                                                               : tensor_constant(builder->arena, initial->dtype,
                                                                                 &initial->shape, initial->value),
                                            state->tensor->dtype);
        state->origin = ORIGIN_PRIMED;
        copy->states[copy->state_count++] = state;
    }
    builder_put_param(builder, copy->number, copy);
    return 0;
}

/* Edits of one entry. What they make points only into the saved model and into their own pool, so that a long series
 * of them does not keep its earlier models alive. */

static void free_file(void *file)
{
    file_free(file);
}

static void release_tensor(void *tensor)
{
    tensor_release(tensor);
}

static int misfit(struct error *err)
{
    return fail(err, EINVAL, "does not fit the checkpoint");
}

/* Later patches get lower copies, so that the last write wins. */
static int add_patches(struct builder *builder, const struct change *change, struct entry *entry, struct error *err)
{
    struct tensor *tensor = entry->tensor;
    boxes unwritten = {0};
    uint32_t copy = 0;
    vec_each (patch, &change->patches)
        if (!box_fits(&patch->box, &tensor->shape) || patch->first < 0 || patch->count < 0 ||
            !range_fits((uint64_t)patch->first, (uint64_t)patch->count,
                        (uint64_t)volume(patch->box.size, patch->box.ndim)))
            return misfit(err);
    if (shape_count(&tensor->shape))
        vec_push(&unwritten, box_whole(&tensor->shape));
    vec_each (patch, &change->patches) {
        struct box parts[MAX_RANGE_BOXES];
        struct window window = {.file = file_new(NULL, patch->file),
                                .length = (uint64_t)patch->count * dtype_size(tensor->dtype)};
        arena_defer(builder->arena, free_file, window.file);
        struct piece *piece =
            tensor_add_piece(tensor, builder->arena, &patch->box,
                             (struct source){.kind = SOURCE_WINDOW, .final = true, .window = window}, 0);
        piece->flat_start = patch->first;
        piece->flat_count = patch->count;
        piece->copy = copy++;
        for (int i = box_split_range(&patch->box, patch->first, patch->count, parts); i-- > 0;)
            boxes_subtract(&unwritten, &parts[i]);
    }
    entry->origin = unwritten.count ? ORIGIN_PARTIAL : ORIGIN_WRITTEN;
    entry->shards = (int32_t)copy + (unwritten.count > 0);
    vec_free(&unwritten);
    return 0;
}

/* `under` is the saved entry that the change's base names, if there is one. */
static int fill_entry(struct builder *builder, const struct change *change, const struct entry *under,
                      struct entry *entry, struct error *err)
{
    struct tensor *base = under ? under->tensor : NULL;
    if (change->base == BASE_CONSTANT)
        base = tensor_constant(builder->arena, change->dtype, &change->shape, change->constant);
    else if (!base || !shape_equal(&base->shape, &change->shape) ||
             (base->dtype != change->dtype && !(cast_is_target(change->dtype) && dtype_is_float(base->dtype))))
        return misfit(err);
    entry->tensor = tensor_cast(builder->arena, base, change->dtype);
    entry->origin = ORIGIN_PRIMED;
    entry->shards = 1;
    entry->is_number = change->is_number;
    entry->tied_to = NONE;
    entry->changed_ns = change->changed_ns;
    entry->change_number = change->number;
    if (!change->patches.count)
        return 0;
    struct source source = {.kind = SOURCE_TENSOR, .tensor = entry->tensor};
    struct box whole = box_whole(&change->shape);
    entry->tensor = arena_new(builder->arena, struct tensor);
    tensor_init(entry->tensor, change->dtype, &change->shape);
    arena_defer(builder->arena, release_tensor, entry->tensor);
    tensor_add_piece(entry->tensor, builder->arena, &whole, source, 0)->copy = UINT32_MAX;
    return add_patches(builder, change, entry, err);
}

/* A parameter that no group lists has a place in the optimizer for as long as it has states. Where there is one group,
 * a newly primed parameter can only be in that. */
static void settle_position(const struct model *model, struct param *param)
{
    if (param->is_listed)
        return;
    const struct param *saved = model_param_at(model->saved, param->number);
    param->group = NONE;
    param->position = saved->state_count ? saved->position : NONE;
    for (size_t i = 0; i < param->state_count; i++) {
        const struct entry *state = param->states[i];
        if (state->stored)
            continue;
        if (param->position == NONE || (model->groups.count == 1 && param->group == NONE))
            param->position = FIRST_JOINED_POSITION + state->change_number;
        if (model->groups.count == 1 && !strchr(state->state, '.'))
            param->group = 0;
    }
}

/* Puts an entry in the place of `old`, which may be NULL for a new state. A NULL entry takes a state away. */
static void replace_entry(struct editor *editor, const struct entry *old, const struct entry *entry)
{
    struct builder *builder = &editor->builder;
    const struct entry *either = entry ? entry : old;
    if (either->role == ROLE_EXTRA) {
        builder_put_extra(builder, either->number, entry);
        return;
    }
    const struct param *before = model_param_at(builder->model, either->number);
    const struct entry *saved_weight = model_param_at(builder->model->saved, either->number)->weight;
    struct param *param = builder_copy_param(builder, before, 1);
    param->state_count = param->missing_count = 0;
    param->unplannable = NULL;
    param->addable = NULL;
    for (size_t i = 0; i < before->state_count; i++)
        if (before->states[i] != old || entry)
            param->states[param->state_count++] = before->states[i] == old ? entry : before->states[i];
    if (either->role == ROLE_MODEL)
        param->weight = entry;
    else if (!old)
        param->states[param->state_count++] = entry;
    if (entry && saved_weight && saved_weight->is_master && text_is(entry->state, MASTER))
        param->weight = entry->changed_ns ? weight_from_master(builder, saved_weight, entry) : saved_weight;
    settle_position(builder->model, param);
    builder_put_param(builder, param->number, param);
    editor->replans = true;
}

static const struct entry *present_at(const struct model *model, const char *path)
{
    const struct entry *entry = model_find(model, path);
    return entry && entry->origin != ORIGIN_MISSING ? entry : NULL;
}

static int apply_set(struct editor *editor, const struct edit *edit, struct error *err)
{
    struct builder *builder = &editor->builder;
    const struct change *change = edit->change;
    const struct model *saved = builder->model->saved;
    const struct entry *original = model_find(saved, edit->path);
    const struct param *param = !original                      ? model_param(saved, change->fqn)
                                : original->role == ROLE_EXTRA ? NULL
                                                               : model_param_at(saved, original->number);
    if (original ? !original->tensor : !param || !change->state)
        return misfit(err);
    struct entry *entry =
        original ? builder_copy_entry(builder, original) : builder_new_state(builder, param, change->state);
    const struct entry *under = change->base != BASE_WEIGHT ? original : param ? param->weight : NULL;
    if (fill_entry(builder, change, under, entry, err) < 0)
        return -1;
    entry->change_path = arena_strdup(builder->arena, edit->path);
    entry_relate(entry, param ? param->shape : NULL);
    replace_entry(editor, present_at(builder->model, entry->path), entry);
    return 0;
}

static int apply_reset(struct editor *editor, const struct edit *edit, struct error *err)
{
    (void)err;
    const struct entry *old = present_at(editor->builder.model, edit->path);
    if (old && old->changed_ns)
        replace_entry(editor, old, model_find(editor->builder.model->saved, edit->path));
    return 0;
}

static int apply_groups(struct editor *editor, const struct edit *edit, struct error *err)
{
    struct builder *builder = &editor->builder;
    if (builder_replace_groups(builder, edit->groups, err) < 0)
        return -1;
    model_each_param (param, builder->model) {
        if (param->is_listed || !(param->state_count || param_is_optimized(param)))
            continue;
        struct param *copy = builder_copy_param(builder, param, 0);
        settle_position(builder->model, copy);
        builder_put_param(builder, copy->number, copy);
    }
    editor->replans = editor->replans_all = true;
    return 0;
}

static int apply_optimizer(struct editor *editor, const struct edit *edit, struct error *err)
{
    (void)err;
    editor->builder.model->chosen = edit->optimizer;
    editor->builder.model->step = edit->step ? *edit->step : NONE;
    editor->replans = editor->replans_all = true;
    return 0;
}

static const struct {
    int (*apply)(struct editor *editor, const struct edit *edit, struct error *err);
    bool borrows;
} EDITS[] = {
    [EDIT_FILTER] = {.apply = apply_filter, .borrows = true},
    [EDIT_RENAME] = {.apply = apply_rename, .borrows = true},
    [EDIT_CAST] = {.apply = apply_cast, .borrows = true},
    [EDIT_MASTERS] = {.apply = apply_masters, .borrows = true},
    [EDIT_PRIME] = {.apply = apply_prime, .borrows = true},
    [EDIT_SET] = {.apply = apply_set},
    [EDIT_RESET] = {.apply = apply_reset},
    [EDIT_GROUPS] = {.apply = apply_groups},
    [EDIT_OPTIMIZER] = {.apply = apply_optimizer},
};

struct editor *editor_begin(const struct model *base, struct problems *notes)
{
    struct editor *editor = xcalloc(1, sizeof *editor);
    builder_begin(&editor->builder, base);
    editor->notes = notes;
    return editor;
}

int editor_apply(struct editor *editor, const struct edit *edit, struct error *err)
{
    bool borrows = EDITS[edit->kind].borrows;
    assert(borrows ? !editor->replans : !editor->borrows);
    if (borrows && !editor->borrows)
        model_keep(editor->builder.arena, model_hold(editor->builder.base));
    editor->borrows |= borrows;
    return EDITS[edit->kind].apply(editor, edit, err);
}

const struct model *editor_end(struct editor *editor, int64_t changed_ns)
{
    if (editor->names_moved)
        builder_index_names(&editor->builder);
    if (editor->replans)
        builder_plan_missing(&editor->builder, editor->replans_all);
    if (changed_ns)
        editor->builder.model->changed_ns = changed_ns;
    const struct model *model = builder_end(&editor->builder);
    free(editor);
    return model;
}
