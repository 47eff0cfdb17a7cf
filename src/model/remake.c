#include "model/remake.h"

#include "base/checked.h"
#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "model/builder.h"
#include "model/groups.h"
#include "model/steps.h"

/* What became of one of the base's parameters. */
struct heir {
    int64_t number; /* of the last new parameter that was made from it */
    size_t count;   /* of those, with one more if any has other sources too */
};

struct remake {
    const struct model *base;
    struct remake_options options;
    struct pool *pool;
    struct pickle *heap;
    struct model_parts *parts; /* in the pool */
    struct map numbers;        /* of the new parameters, by their FQNs */
    param_list first_sources;  /* of each new parameter; NULL for one without */
    struct heir *heirs;        /* by the numbers of the base */
    size_t extra_count;        /* The extras are the first entries. */
    VEC(struct entry) new_extras;
};

static void free_heap(void *heap)
{
    pickle_free(heap);
}

static void free_parts(void *context)
{
    struct model_parts *parts = context;
    parts->from = (struct provenance){0}; /* Its lists are the base's. */
    model_parts_free(parts);
}

struct remake *remake_begin(const struct model *base, struct remake_options options)
{
    struct remake *remake = xmalloc(sizeof *remake);
    *remake = (struct remake){.base = base, .options = options, .pool = pool_new(), .heap = pickle_new()};
    struct arena *arena = remake_arena(remake);
    struct model_parts *parts = remake->parts = arena_new(arena, struct model_parts);
    model_keep(arena, model_hold(base));
    arena_defer(arena, free_heap, remake->heap);
    arena_defer(arena, free_parts, parts);
    remake->heirs = xcalloc(base->params.count, sizeof *remake->heirs);
    parts->from = *base->from;
    parts->from.remade_from = base->from->remade_from ? base->from->remade_from : base->saved;
    parts->from.module_metadata = options.keeps_keys ? base->module_metadata : (struct value){0};
    parts->from.keys.count = options.keeps_keys ? parts->from.keys.count : 0;
    parts->from.traits.order_known &= options.keeps_order;
    parts->from.traits.weights_in_order &= options.keeps_order;
    for (size_t g = 0; g < base->groups.count && !options.no_optimizer; g++)
        vec_push(&parts->groups, base->groups.at[g]);
    for (int64_t i = 0; (size_t)i < base->extras.count; i++) {
        if (!model_extra_at(base, i))
            continue;
        struct entry extra = *model_extra_at(base, i);
        extra.pool = NULL;
        extra.has_flat_key &= options.keeps_keys;
        vec_push(&parts->entries, extra);
    }
    remake->extra_count = parts->entries.count;
    remake->options.config = arena_strdup(arena, options.config);
    struct value config = {0};
    if (options.config)
        config = value_parse_json(remake->heap, options.config, strlen(options.config), "", &(struct error){0});
    if (value_is_dict(config))
        remake_set_extra(remake, "extra/config", config);
    return remake;
}

struct arena *remake_arena(struct remake *remake)
{
    return &remake->pool->arena;
}

struct pickle *remake_heap(struct remake *remake)
{
    return remake->heap;
}

struct provenance *remake_provenance(struct remake *remake)
{
    return &remake->parts->from;
}

struct model_parts *remake_parts(struct remake *remake)
{
    return remake->parts;
}

void remake_set_extra(struct remake *remake, const char *path, struct value value)
{
    struct entry *found = NULL;
    for (size_t i = 0; i < remake->extra_count; i++)
        found = text_is(remake->parts->entries.at[i].path, path) ? &remake->parts->entries.at[i] : found;
    vec_each (extra, &remake->new_extras)
        found = text_is(extra->path, path) ? extra : found;
    if (found) {
        found->value = value;
        found->tensor = found->stored = NULL;
        return;
    }
    path = arena_strdup(remake_arena(remake), path);
    vec_push(&remake->new_extras, (struct entry){.role = ROLE_EXTRA,
                                                 .path = path,
                                                 .fqn = text_last(path, '/'),
                                                 .value = value,
                                                 .tied_to = NONE,
                                                 .saved_key = ""});
}

void remake_set_group(struct remake *remake, size_t group, struct value options)
{
    if (group < remake->parts->groups.count)
        remake->parts->groups.at[group].options = options;
}

/* The parameter is valid until the next one is made. */
static struct param *new_param(struct remake *remake, const char *fqn, const struct param *source, struct error *err)
{
    int64_t number = (int64_t)remake->parts->params.count;
    if (map_get(&remake->numbers, fqn) || (size_t)number >= MAX_ITEMS) {
        error_set(err, EINVAL,
                  (size_t)number < MAX_ITEMS ? "two parameters would have the name %s"
                                             : "%s would be past the limit of 4 Mi parameters",
                  fqn);
        return NULL;
    }
    fqn = arena_strdup(remake_arena(remake), fqn);
    map_put(&remake->numbers, fqn, arena_copy(remake_arena(remake), &number, sizeof number));
    vec_push(&remake->first_sources, source);
    vec_push(&remake->parts->params, (struct param){.number = number, .fqn = fqn, .group = NONE, .position = NONE});
    return &remake->parts->params.at[number];
}

int remake_add_tied_weight(struct remake *remake, const char *fqn, struct tensor *weight, const char *tied_to,
                           struct error *err)
{
    const int64_t *owner = tied_to ? map_get(&remake->numbers, tied_to) : NULL;
    const struct param *param = new_param(remake, fqn, NULL, err);
    if (!param)
        return -1;
    vec_push(&remake->parts->entries, (struct entry){.role = ROLE_MODEL,
                                                     .number = param->number,
                                                     .path = path_of_weight(remake_arena(remake), fqn),
                                                     .tensor = weight,
                                                     .stored = weight,
                                                     .tied_to = owner ? *owner : NONE,
                                                     .saved_key = ""});
    return 0;
}

int remake_add_weight(struct remake *remake, const char *fqn, struct tensor *weight, struct error *err)
{
    return remake_add_tied_weight(remake, fqn, weight, NULL, err);
}

static const struct entry *entry_like(const struct param *param, const struct entry *like)
{
    return like->state ? param_state(param, like->state) : param->weight;
}

static bool is_single_valued(const struct entry *entry)
{
    return entry->state && (entry->form == FORM_SCALAR || entry->tensor->shape.ndim == 0);
}

static int check_equal_numbers(const struct recipe *recipe, const struct entry *like, struct error *err)
{
    double first, own;
    for (size_t i = 1; i < recipe->count; i++) {
        const struct entry *other = entry_like(recipe->sources[i], like);
        if (!entry_number(like, &first) || !entry_number(other, &own) || first != own)
            return fail(err, EINVAL, "%s and %s differ, and %s can have only one", like->path, other->path,
                        recipe->fqn);
    }
    return 0;
}

/* What was saved goes the same way as what is shown, so that masters can still be compared with their weights. */
static int make_tensors(struct remake *remake, const struct recipe *recipe, struct entry *entry, struct error *err)
{
    struct arena *arena = remake_arena(remake);
    const struct entry *like = entry_like(recipe->sources[0], entry);
    struct tensor **shown = xcalloc(2 * recipe->count, sizeof *shown), **stored = shown + recipe->count;
    bool all_stored = true, all_as_stored = true;
    for (size_t i = 0; i < recipe->count; i++) {
        const struct entry *source = entry_like(recipe->sources[i], like);
        shown[i] = source->tensor;
        stored[i] = source->stored;
        all_stored &= stored[i] && shape_equal(&stored[i]->shape, &shown[i]->shape);
        all_as_stored &= stored[i] == shown[i];
        entry->changed_ns = max_i64(entry->changed_ns, source->changed_ns);
        entry->origin = entry->origin == ORIGIN_SAVED ? source->origin : entry->origin;
    }
    entry->tensor = recipe->make(recipe->context, arena, like, shown, err);
    entry->stored = all_as_stored || !entry->tensor ? entry->tensor
                    : all_stored                    ? recipe->make(recipe->context, arena, like, stored, err)
                                                    : NULL;
    free(shown);
    return entry->tensor ? 0 : -1;
}

static int add_entry(struct remake *remake, const struct recipe *recipe, const struct param *param,
                     const struct entry *like, struct error *err)
{
    struct arena *arena = remake_arena(remake);
    struct entry entry = *like;
    entry.pool = NULL;
    entry.number = param->number;
    entry.path = like->state ? path_of_state(arena, param->fqn, like->state) : path_of_weight(arena, param->fqn);
    entry.former_path = text_is(entry.path, like->path) ? like->former_path : NULL;
    entry.has_flat_key &= remake->options.keeps_keys;
    entry.tied_to = NONE;
    if (is_single_valued(like) && check_equal_numbers(recipe, like, err) < 0)
        return -1;
    if (recipe->make && !is_single_valued(like)) {
        if (like->form != FORM_POINT && !recipe->takes_any_form)
            return fail(err, EINVAL, "%s has shape %s, unlike its weight, so there is no exact way to make it for %s",
                        like->path, shape_text(&like->tensor->shape).text, recipe->fqn);
        if (make_tensors(remake, recipe, &entry, err) < 0)
            return -1;
    }
    const int64_t *owner = recipe->tied_to && !like->state ? map_get(&remake->numbers, recipe->tied_to) : NULL;
    entry.tied_to = owner ? *owner : NONE;
    vec_push(&remake->parts->entries, entry);
    return 0;
}

static bool carries_state(const struct remake *remake, const struct recipe *recipe, const struct entry *state)
{
    return !recipe->only_weight && (!remake->options.no_optimizer || text_is(state->state, MASTER));
}

static int check_has_states(const struct remake *remake, const struct recipe *recipe, const struct param *param,
                            const struct param *of, struct error *err)
{
    for (size_t i = 0; i < of->state_count; i++)
        if (carries_state(remake, recipe, of->states[i]) && !param_state(param, of->states[i]->state))
            return fail(err, EINVAL, "%s has the state %s and %s has not, so they cannot be joined as %s", of->fqn,
                        of->states[i]->state, param->fqn, recipe->fqn);
    return 0;
}

static bool have_same_options(const struct remake *remake, const struct param *a, const struct param *b)
{
    if (a->group == b->group || a->group == NONE || b->group == NONE)
        return a->group == b->group;
    struct value ours = group_options(remake->base, a->group), theirs = group_options(remake->base, b->group);
    bool same = value_length(ours) == value_length(theirs);
    for (size_t i = 0; same && i < value_length(ours); i++) {
        const char *key = value_string(value_key(ours, i));
        same = key && (is_member_key(key) || value_equal(value_at(ours, i), value_get(theirs, key)));
    }
    return same;
}

static int check_sources(const struct remake *remake, const struct recipe *recipe, struct error *err)
{
    const struct param *first = recipe->sources[0];
    bool is_trained = !recipe->only_weight && !remake->options.no_optimizer;
    for (size_t i = 0; i < recipe->count; i++) {
        const struct param *source = recipe->sources[i];
        if (is_trained && value_is_set(param_details(source)->nested_states) &&
            (recipe->make || !text_is(source->fqn, recipe->fqn)))
            return fail(err, EINVAL, "the states of %s are no plain tensors, so they cannot be made for %s",
                        source->fqn, recipe->fqn);
        if (!source->weight != !first->weight)
            return fail(err, EINVAL, "only one of %s and %s has a weight, so they cannot be joined as %s", first->fqn,
                        source->fqn, recipe->fqn);
        if (is_trained && !have_same_options(remake, first, source))
            return fail(err, EINVAL, "%s and %s are not in one group of the optimizer, so they cannot be joined as %s",
                        first->fqn, source->fqn, recipe->fqn);
        if (i && (check_has_states(remake, recipe, source, first, err) < 0 ||
                  check_has_states(remake, recipe, first, source, err) < 0))
            return -1;
    }
    return 0;
}

static void take_place(struct param *param, const struct recipe *recipe)
{
    const struct param *first = recipe->sources[0];
    param->group = first->group;
    param->position = first->position;
    param->is_listed = first->is_listed;
    param->optimizer = first->optimizer;
    for (size_t i = 0; i < recipe->count; i++)
        param->lost_state = param->lost_state ? param->lost_state : recipe->sources[i]->lost_state;
    if (text_is(param->fqn, first->fqn))
        param->saved_name = first->saved_name;
}

static void take_details(struct param_details *details, const struct recipe *recipe, bool is_trained)
{
    const struct param *first = recipe->sources[0];
    details->extra_state = first->details->extra_state;
    if (is_trained)
        details->nested_states = first->details->nested_states;
    if (!recipe->make)
        details->cut = first->details->cut;
    if (text_is(recipe->fqn, first->fqn)) {
        details->former_fqn = first->details->former_fqn;
        details->former_optim_fqn = first->details->former_optim_fqn;
    }
}

int remake_add(struct remake *remake, const struct recipe *recipe, struct error *err)
{
    const struct param *first = recipe->sources[0];
    struct param *param = check_sources(remake, recipe, err) < 0 ? NULL : new_param(remake, recipe->fqn, first, err);
    if (!param)
        return -1;
    bool is_trained = !recipe->only_weight && !remake->options.no_optimizer;
    if (is_trained)
        take_place(param, recipe);
    if (first->details)
        take_details(param_edit_details(param, remake_arena(remake)), recipe, is_trained);
    if (model_param_at(remake->base, first->number) == first && !recipe->tied_to)
        remake->heirs[first->number] = (struct heir){
            .number = param->number, .count = remake->heirs[first->number].count + 1 + (recipe->count > 1)};
    if (first->weight && add_entry(remake, recipe, param, first->weight, err) < 0)
        return -1;
    for (size_t i = 0; i < first->state_count; i++)
        if (carries_state(remake, recipe, first->states[i]) &&
            add_entry(remake, recipe, param, first->states[i], err) < 0)
            return -1;
    return 0;
}

/* A tie stays where each of its names has become just one parameter. */
static void keep_ties(struct remake *remake)
{
    vec_each (entry, &remake->parts->entries) {
        const struct param *source = entry->role == ROLE_MODEL ? remake->first_sources.at[entry->number] : NULL;
        if (!source || model_param_at(remake->base, source->number) != source || source->weight->tied_to == NONE)
            continue;
        const struct heir *own = &remake->heirs[source->number], *owner = &remake->heirs[source->weight->tied_to];
        if (own->count == 1 && own->number == entry->number && owner->count == 1 && owner->number < entry->number)
            entry->tied_to = owner->number;
    }
}

static int compare_places(const void *left, const void *right)
{
    const struct param *a = *(struct param *const *)left, *b = *(struct param *const *)right;
    return a->position != b->position ? compare_i64(a->position, b->position) : compare_i64(a->number, b->number);
}

/* The parts of one parameter follow each other, at its place. */
static void renumber_positions(struct model_parts *parts)
{
    VEC(struct param *) trained = {0};
    vec_each (param, &parts->params)
        if (param_is_optimized(param))
            vec_push(&trained, param);
    vec_sort(&trained, compare_places);
    for (size_t i = 0; i < trained.count; i++)
        trained.at[i]->position = (int64_t)i;
    vec_free(&trained);
}

/* A state that a view has left out is not missing. */
static void keep_missing_of_sources(struct remake *remake, struct builder *builder)
{
    model_each_param (param, builder->model) {
        const struct param *source = remake->first_sources.at[param->number];
        if (!param->missing_count && !param->unplannable)
            continue;
        struct param *copy = builder_copy_param(builder, param, 0);
        copy->missing_count = 0;
        copy->unplannable = source && !remake->options.no_optimizer ? source->unplannable : NULL;
        for (size_t i = param->state_count; i < param->state_count + param->missing_count; i++)
            if (source && !remake->options.no_optimizer && param_state_in_path(source, param->states[i]->state))
                copy->states[copy->state_count + copy->missing_count++] = param->states[i];
        builder_put_param(builder, copy->number, copy);
    }
}

void remake_abandon(struct remake *remake)
{
    map_free(&remake->numbers);
    vec_free(&remake->first_sources);
    vec_free(&remake->new_extras);
    free(remake->heirs);
    pool_drop(remake->pool);
    free(remake);
}

const struct model *remake_end(struct remake *remake)
{
    const struct model *base = remake->base;
    keep_ties(remake);
    renumber_positions(remake->parts);
    vec_each (extra, &remake->new_extras)
        vec_push(&remake->parts->entries, *extra);
    struct model *saved = model_assemble(remake->parts, remake_arena(remake));
    saved->storage = pool_hold(remake->pool);
    saved->config = remake->options.config ? remake->options.config : base->config;
    saved->changed_ns = base->changed_ns;
    saved->groups_replaced = base->groups_replaced;
    saved->is_filtered = base->is_filtered;
    saved->lacks_groups = base->lacks_groups || remake->options.no_optimizer;
    saved->scaled_count = base->scaled_count;
    saved->quantized_count = base->quantized_count;
    saved->chosen = base->chosen;
    saved->step = base->step;
    struct builder builder;
    builder_begin(&builder, saved);
    model_drop(saved);
    builder_plan_missing(&builder, true);
    if (base->is_filtered || remake->options.no_optimizer)
        keep_missing_of_sources(remake, &builder);
    remake_abandon(remake);
    return builder_end(&builder);
}
