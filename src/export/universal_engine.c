/* The model files of a universal checkpoint, from which DeepSpeed's engine takes its counters and its scheduler. */
#include "export/universal.h"

/* Returns a count that DeepSpeed's engine saved, or `otherwise`. */
static double saved_count(const struct export *export, const char *path, double otherwise)
{
    const struct entry *saved = referent_of(export->model, path);
    double count = otherwise;
    if (saved && !saved->tensor)
        value_number(saved->value, &count);
    return count >= 0 && count < 1e18 ? count : 0;
}

int64_t universal_count_steps(const struct export *export)
{
    return (int64_t)saved_count(export, "extra/global_steps", ((const struct universal *)export->plan)->highest.count);
}

static struct value shape_value(struct pickle *heap, const struct shape *shape)
{
    struct value axes[MAX_AXES];
    for (int axis = 0; axis < shape->ndim; axis++)
        axes[axis] = value_new_int(heap, shape->dim[axis]);
    return value_new_list(heap, axes, (size_t)shape->ndim);
}

/* A dict of names and shapes for each group, and one more for the trained parameters that are in none. */
static struct value param_shapes(struct export *export)
{
    const struct universal *plan = export->plan;
    struct pickle *heap = export->values;
    struct value shapes = value_new_list(heap, NULL, 0);
    vec_each (each, &plan->trained) {
        const struct param *param = *each;
        size_t group = universal_group(export->model, param);
        if (!param->shape)
            continue;
        while (value_length(shapes) <= group)
            value_append(heap, shapes, (struct value[]){value_new_dict(heap, NULL, 0)}, 1);
        dict_add(heap, value_at(shapes, group), param->fqn, shape_value(heap, param->shape));
    }
    return shapes;
}

/* torch's schedulers keep their position under the first name, and DeepSpeed's under the second, which is one less. */
static const char LAST_EPOCH[] = "last_epoch", LAST_BATCH[] = "last_batch_iteration";

/* The schedulers of torch and of DeepSpeed can go on from this, with the settings that the script gives them. */
static struct value scheduler_at(struct export *export, int64_t steps)
{
    struct pickle *heap = export->values;
    struct value state = value_new_dict(heap, NULL, 0), lambdas = value_new_list(heap, NULL, 0);
    value_append(heap, lambdas, (struct value[]){value_new_none(heap)}, 1);
    dict_add(heap, state, LAST_BATCH, value_new_int(heap, steps - 1));
    dict_add(heap, state, LAST_EPOCH, value_new_int(heap, steps));
    dict_add(heap, state, "_step_count", value_new_int(heap, steps + 1));
    dict_add(heap, state, "lr_lambdas", lambdas);
    return state;
}

static bool is_scheduler(struct value state)
{
    return value_is_set(value_get(state, LAST_EPOCH)) || value_is_set(value_get(state, LAST_BATCH));
}

/* A state dict that was flattened, or holds tensors, is a folder. Its nested members are left to the script, since
 * flattening loses the types of their keys. */
static struct value gather_folder(struct export *export, const entry_list *extras, const char *folder, bool carry)
{
    struct value state = value_new_dict(export->values, NULL, 0);
    vec_each (each, extras) {
        const struct entry *entry = *each;
        const char *name = text_after(entry->path, folder);
        if (!name || strchr(name, '/') || (!entry->tensor && value_obstacle(entry->value, UNPICKLER_FREE)))
            continue;
        dict_add(export->values, state, name,
                 entry->tensor ? value_new_reference(export->values, entry->root_path) : entry->value);
        if (carry)
            export_carry(export, entry);
    }
    return state;
}

/* Returns the state dict that the entry is, or holds alone in a list, or gives the position of; else an absent value.
 */
static struct value scheduler_of(struct export *export, const entry_list *extras, const struct entry *entry, bool carry)
{
    const char *name = text_last(entry->path, '/');
    if (text_is(name, LAST_EPOCH) || text_is(name, LAST_BATCH))
        return gather_folder(export, extras, arena_strndup(&export->arena, entry->path, (size_t)(name - entry->path)),
                             carry);
    bool is_listed = value_is_sequence(entry->value) && value_length(entry->value) == 1;
    struct value state = is_listed ? value_at(entry->value, 0) : entry->value;
    if (!is_scheduler(state) || value_obstacle(state, UNPICKLER_FREE))
        return (struct value){0};
    if (carry)
        export_carry(export, entry);
    return state;
}

/* Returns the one scheduler among these extras, of which each rank may have saved a copy; else an absent value. */
static struct value find_scheduler(struct export *export, const entry_list *extras)
{
    enum { MOST_COMPARISONS = 1 << 26 };
    struct value found = {0};
    size_t work = 0;
    vec_each (entry, extras) {
        struct value state = scheduler_of(export, extras, *entry, false);
        if (!value_is_set(state))
            continue;
        if ((value_is_set(found) && !value_equal(found, state)) || (work += extras->count) > MOST_COMPARISONS)
            return (struct value){0};
        found = state;
    }
    vec_each (entry, extras)
        scheduler_of(export, extras, *entry, true);
    int64_t steps;
    if (!value_is_set(value_get(found, LAST_BATCH)) && value_whole_number(value_get(found, LAST_EPOCH), &steps) &&
        steps >= 0)
        found = dict_with(export->values, found, LAST_BATCH, value_new_int(export->values, steps - 1));
    return found;
}

/* An engine that has a scheduler fails without this value, and so is never left at the start of its schedule. */
static struct value scheduler_state(struct export *export)
{
    const struct universal *plan = export->plan;
    entry_list all = {0}, extras = {0};
    model_entries(export->model, &all);
    vec_each (entry, &all)
        if ((*entry)->topic == TOPIC_SCHEDULER)
            vec_push(&extras, *entry);
    int64_t steps = plan->global_steps - (int64_t)saved_count(export, "extra/skipped_steps", 0);
    struct value state = extras.count ? find_scheduler(export, &extras) : scheduler_at(export, steps);
    if (!extras.count && value_is_set(value_get(group_options(export->model, 0), "initial_lr")))
        export_note(
            export,
            "has only the position of the scheduler, step %lld, since the run had one and no state of it is here",
            (long long)steps);
    if (extras.count && !value_is_set(state))
        export_note(export,
                    "has no state for the engine's scheduler, since %s is not that of one scheduler. Pass "
                    "load_lr_scheduler_states=False to load_checkpoint, and restore the scheduler in the script",
                    extras.at[0]->path);
    vec_free(&extras);
    vec_free(&all);
    return state;
}

static struct value model_states(struct export *export)
{
    static const char *const counters[] = {"global_steps", "skipped_steps", "global_samples", "lr_scheduler", NULL};
    const struct universal *plan = export->plan;
    struct pickle *heap = export->values;
    struct value states = value_new_dict(heap, NULL, 0);
    dict_add(heap, states, "dp_world_size", value_new_int(heap, 1));
    dict_add(heap, states, "mp_world_size", value_new_int(heap, 1));
    dict_add(heap, states, "global_steps", value_new_int(heap, plan->global_steps));
    dict_add(heap, states, "skipped_steps", value_new_int(heap, 0));
    dict_add(heap, states, "param_shapes", param_shapes(export));
    dict_add(heap, states, "shared_params", value_new_dict(heap, NULL, 0));
    dict_add(heap, states, "buffer_names", value_new_list(heap, NULL, 0));
    for (const char *const *key = counters; export->model->from->traits.counts_in_ints && *key; key++) {
        const char *path = arena_format(&export->arena, "extra/%s", *key);
        struct value saved = value_new_reference(heap, path);
        const struct entry *entry = referent_of(export->model, path);
        if (entry && (entry->tensor || value_is_set(entry->value)) &&
            export_carry_value(export, saved, UNPICKLER_FREE, "the engine", value_new_string(heap, *key)))
            states = dict_with(heap, states, *key, saved);
    }
    if (!value_is_set(value_get(states, "lr_scheduler")))
        states = dict_with(heap, states, "lr_scheduler", scheduler_state(export));
    return states;
}

void universal_add_model_states(struct export *export, struct value module)
{
    struct pickle *heap = export->values;
    struct value states = model_states(export);
    export_add_value(export, universal_path(export, "mp_rank_00_model_states.pt"),
                     dict_with(heap, states, "module", module), UNPICKLER_FREE);
    if (((const struct universal *)export->plan)->has_stage3_files)
        export_add_value(export, universal_path(export, "zero_pp_rank_0_mp_rank_00_model_states.pt"),
                         dict_with(heap, states, "module", value_new_dict(heap, NULL, 0)), UNPICKLER_FREE);
}
