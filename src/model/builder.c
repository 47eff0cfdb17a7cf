/* Models share their records through pages. A page counts the models that use it, and holds the pool of each record
 * on it, so a pool goes as soon as no model has a record in it. A builder copies a page before its first change to it.
 */
#include "model/builder.h"

#include <assert.h>

#include "base/checked.h"
#include "codec/pickle_build.h"

enum { PAGE_RECORDS = 128 };

struct page {
    atomic_size_t references;
    const void *records[PAGE_RECORDS];
};

/* Calls `use` with each pool that a record needs. */
typedef void pool_walk(const void *record, void (*use)(struct pool *));

static void walk_extra(const void *record, void (*use)(struct pool *))
{
    use(((const struct entry *)record)->pool);
}

static void walk_param(const void *record, void (*use)(struct pool *))
{
    const struct param *param = record;
    if (param->weight)
        use(param->weight->pool);
    for (size_t i = 0; i < param->state_count + param->missing_count; i++)
        use(param->states[i]->pool);
    if (param->addable)
        use(param->addable->pool);
    use(param->pool); /* This comes last, since the parameter itself may go with it. */
}

static void hold_pool(struct pool *pool)
{
    pool_hold(pool);
}

static size_t page_count(const struct pages *pages)
{
    return (pages->count + PAGE_RECORDS - 1) / PAGE_RECORDS;
}

static void drop_page(struct page *page, pool_walk *walk)
{
    if (--page->references > 0)
        return;
    for (size_t i = 0; i < PAGE_RECORDS; i++)
        if (page->records[i])
            walk(page->records[i], pool_drop);
    free(page);
}

static void drop_pages(struct pages *pages, pool_walk *walk)
{
    for (size_t i = 0; i < page_count(pages); i++)
        drop_page(pages->at[i], walk);
    free(pages->at);
}

/* Pages that `shared` does not have are made empty. */
static struct pages make_pages(size_t count, struct page *const *shared)
{
    struct pages pages = {.count = count};
    pages.at = xcalloc(page_count(&pages), sizeof *pages.at);
    for (size_t i = 0; i < page_count(&pages); i++) {
        pages.at[i] = shared ? shared[i] : xcalloc(1, sizeof(struct page));
        pages.at[i]->references++;
    }
    return pages;
}

static const void *record_at(const struct pages *pages, int64_t number)
{
    if (number < 0 || (size_t)number >= pages->count)
        return NULL;
    return pages->at[number / PAGE_RECORDS]->records[number % PAGE_RECORDS];
}

static void put_record(struct pages *pages, int64_t number, const void *record, pool_walk *walk)
{
    assert(number >= 0 && (size_t)number < pages->count);
    struct page **page = &pages->at[number / PAGE_RECORDS];
    if ((*page)->references > 1) {
        struct page *copy = xcalloc(1, sizeof *copy);
        copy->references = 1;
        for (size_t i = 0; i < PAGE_RECORDS; i++)
            if ((copy->records[i] = (*page)->records[i]))
                walk(copy->records[i], hold_pool);
        drop_page(*page, walk);
        *page = copy;
    }
    const void **place = &(*page)->records[number % PAGE_RECORDS];
    if (record)
        walk(record, hold_pool);
    if (*place)
        walk(*place, pool_drop);
    *place = record;
}

const struct param *model_param_at(const struct model *model, int64_t number)
{
    return record_at(&model->params, number);
}

const struct entry *model_extra_at(const struct model *model, int64_t number)
{
    return record_at(&model->extras, number);
}

const struct model *model_hold(const struct model *model)
{
    ((struct model *)model)->references++;
    return model;
}

void model_drop(const struct model *held)
{
    struct model *model = (struct model *)held;
    if (!model || --model->references > 0)
        return;
    drop_pages(&model->params, walk_param);
    drop_pages(&model->extras, walk_extra);
    pool_drop(model->groups.pool);
    pool_drop(model->names->pool);
    free(model->exemplars);
    if (model->saved == model)
        pool_drop(model->storage);
    else if (model->storage)
        model_drop(model->saved);
    free(model);
}

void builder_begin(struct builder *builder, const struct model *base)
{
    struct model *model = xmalloc(sizeof *model);
    size_t after_count = offsetof(struct model, from); /* Other threads change the count meanwhile. */
    memcpy((char *)model + after_count, (const char *)base + after_count, sizeof *model - after_count);
    atomic_init(&model->references, 1);
    model->params = make_pages(base->params.count, base->params.at);
    model->extras = make_pages(base->extras.count, base->extras.at);
    if (base->exemplars) {
        size_t bytes = (base->groups.count + 1) * sizeof *base->exemplars;
        model->exemplars = memcpy(xmalloc(bytes), base->exemplars, bytes);
    }
    pool_hold(model->groups.pool);
    pool_hold(model->names->pool);
    if (model->storage)
        model_hold(model->saved);
    *builder = (struct builder){.model = model, .base = base, .pool = pool_new()};
    builder->arena = &builder->pool->arena;
}

const struct model *builder_end(struct builder *builder)
{
    vec_free(&builder->touched);
    pool_drop(builder->pool);
    return builder->model;
}

static void free_heap(void *heap)
{
    pickle_free(heap);
}

struct pickle *builder_heap(struct builder *builder)
{
    struct pickle *heap = pickle_new();
    arena_defer(builder->arena, free_heap, heap);
    return heap;
}

struct entry *builder_copy_entry(struct builder *builder, const struct entry *entry)
{
    struct entry *copy = arena_copy(builder->arena, entry, sizeof *entry);
    copy->pool = builder->pool;
    return copy;
}

struct param *builder_copy_param(struct builder *builder, const struct param *param, size_t more)
{
    struct param *copy = arena_copy(builder->arena, param, sizeof *param);
    size_t count = param->state_count + param->missing_count;
    copy->pool = builder->pool;
    copy->states = arena_alloc(builder->arena, count + more, sizeof *copy->states);
    for (size_t i = 0; i < count; i++)
        copy->states[i] = param->states[i];
    return copy;
}

struct entry *builder_new_state(struct builder *builder, const struct param *param, const char *state)
{
    const char *path = path_of_state(builder->arena, param->fqn, state);
    return builder_copy_entry(builder, &(struct entry){.role = ROLE_STATE,
                                                       .number = param->number,
                                                       .path = path,
                                                       .root_path = path,
                                                       .fqn = param->fqn,
                                                       .state = arena_strdup(builder->arena, state),
                                                       .tied_to = NONE,
                                                       .named_by = builder->model->from->traits.named_by,
                                                       .saved_key = ""});
}

/* `sign` is 1 for a record that comes, and SIZE_MAX, which wraps to a subtraction, for one that goes. */
static void count_entry(struct model *model, const struct entry *entry, size_t sign)
{
    if (!entry)
        return;
    model->weight_count += entry->role == ROLE_MODEL ? sign : 0;
    model->state_count += entry->role == ROLE_STATE ? sign : 0;
    model->master_count += text_is(entry->state, MASTER) ? sign : 0;
    const struct param *saved =
        entry->is_master && model->saved != model ? model_param_at(model->saved, entry->number) : NULL;
    bool is_saved_as_master = entry->is_master && (!saved || saved->weight->is_master);
    model->change_count += entry->changed_ns && entry->origin != ORIGIN_EDITED && !is_saved_as_master ? sign : 0;
    model->patched_count += entry->changed_ns && entry->origin != ORIGIN_PRIMED ? sign : 0;
}

static void count_param(struct model *model, const struct param *param, size_t sign)
{
    if (!param)
        return;
    count_entry(model, param->weight, sign);
    for (size_t i = 0; i < param->state_count; i++)
        count_entry(model, param->states[i], sign);
}

void builder_put_param(struct builder *builder, int64_t number, const struct param *param)
{
    count_param(builder->model, model_param_at(builder->model, number), SIZE_MAX);
    count_param(builder->model, param, 1);
    put_record(&builder->model->params, number, param, walk_param);
    if (builder->base && (!builder->touched.count || builder->touched.at[builder->touched.count - 1] != number))
        vec_push(&builder->touched, number);
}

void builder_put_extra(struct builder *builder, int64_t number, const struct entry *extra)
{
    count_entry(builder->model, model_extra_at(builder->model, number), SIZE_MAX);
    count_entry(builder->model, extra, 1);
    put_record(&builder->model->extras, number, extra, walk_extra);
}

void builder_put_groups(struct builder *builder, struct groups groups)
{
    pool_hold(groups.pool);
    pool_drop(builder->model->groups.pool);
    builder->model->groups = groups;
    free(builder->model->exemplars);
    builder->model->exemplars = NULL;
}

const struct shape *param_find_shape(const struct param *param)
{
    if (param->weight)
        return &param->weight->tensor->shape;
    const struct shape *largest = NULL;
    for (size_t i = 0; i < param->state_count; i++) {
        const struct entry *state = param->states[i];
        const struct shape *shape = &state->tensor->shape;
        if (state_is_known(state->state) && state_form_of(state->state, shape, shape) == FORM_POINT &&
            (!largest || shape->ndim > largest->ndim))
            largest = shape;
    }
    return largest;
}

void entry_relate(struct entry *entry, const struct shape *shape)
{
    if (entry->role != ROLE_STATE)
        entry->form = entry->role == ROLE_MODEL ? FORM_POINT : FORM_UNKNOWN;
    else if (shape)
        entry->form = state_form_of(entry->state, &entry->tensor->shape, shape);
    else /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a state has a tensor */
        entry->form = entry->tensor->shape.ndim ? FORM_UNKNOWN : FORM_SCALAR;
    entry->param_ndim = (int8_t)(shape ? shape->ndim : 0);
}

/* Gives each parameter its weight and its states, in the order of the entries, and appends the extras to a list. A
 * large model is larger than the processor's caches, so every walk over it counts. */
static void attach_entries(struct model_parts *parts, struct arena *arena, entry_list *extras)
{
    vec_each (entry, &parts->entries)
        if (entry->role == ROLE_STATE)
            parts->params.at[entry->number].state_count++;
    vec_each (param, &parts->params) {
        param->number = param - parts->params.at;
        param->states = arena_alloc(arena, param->state_count, sizeof *param->states);
        param->state_count = 0;
    }
    vec_each (entry, &parts->entries) {
        entry->root_path = entry->path;
        if (entry->role == ROLE_EXTRA) {
            entry_relate(entry, NULL);
            entry->number = (int64_t)extras->count;
            vec_push(extras, entry);
            continue;
        }
        struct param *param = &parts->params.at[entry->number];
        *(entry->role == ROLE_MODEL ? &param->weight : &param->states[param->state_count++]) = entry;
        entry->fqn = param->fqn;
    }
}

static void relate_param(struct param *param)
{
    param->shape = param_find_shape(param);
    if (param->weight)
        entry_relate((struct entry *)param->weight, param->shape);
    for (size_t i = 0; i < param->state_count; i++)
        entry_relate((struct entry *)param->states[i], param->shape);
}

struct model *model_assemble(struct model_parts *parts, struct arena *arena)
{
    struct model *model = xcalloc(1, sizeof *model);
    struct builder builder = {.model = model, .pool = pool_new()};
    entry_list extras = {0};
    builder.arena = &builder.pool->arena;
    attach_entries(parts, arena, &extras);
    model->references = 1;
    model->from = &parts->from;
    model->saved = model;
    model->step = NONE;
    model->module_metadata = parts->from.module_metadata;
    model->params = make_pages(parts->params.count, NULL);
    model->extras = make_pages(extras.count, NULL);
    model->groups = (struct groups){.at = parts->groups.at, .count = parts->groups.count};
    vec_each (param, &parts->params) {
        relate_param(param);
        builder_put_param(&builder, param->number, param);
    }
    vec_each (extra, &extras)
        builder_put_extra(&builder, (*extra)->number, *extra);
    vec_free(&extras);
    builder_index_names(&builder);
    return (struct model *)builder_end(&builder);
}

void model_parts_free(struct model_parts *parts)
{
    vec_free(&parts->from.optimizers);
    vec_free(&parts->keys);
    vec_free(&parts->params);
    vec_free(&parts->entries);
    vec_free(&parts->groups);
}
