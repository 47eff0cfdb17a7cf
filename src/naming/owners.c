/* Reads an optimizer's groups, and sorts its states by the parameter that they belong to. */
#include <math.h>

#include "base/checked.h"
#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "model/groups.h"
#include "model/states.h"
#include "naming/namer.h"
#include "tensor/region.h"

const char IN_GROUPS[] = "param_groups.json";

static struct value number_of(struct pickle *heap, struct tensor *tensor)
{
    struct region region = region_whole(tensor);
    struct error ignored;
    double number;
    if (shape_count(&tensor->shape) != 1 || region_read_number(&region, &number, &ignored) < 0)
        return dict_with(heap, (struct value){0}, "$tensor", value_new_string(heap, shape_text(&tensor->shape).text));
    return dtype_is_float(tensor->dtype) ? value_new_float(heap, number)
                                         : value_new_int(heap, (int64_t)fmin(fmax(number, -0x1p62), 0x1p62));
}

/* An option that was a tensor gives its value here, and stays a tensor under extra/. */
static struct value take_option(struct namer *namer, struct item *item)
{
    namer->lost_optimizer |= item->lost;
    if (item->tensor)
        return number_of(namer->saved->values, item->tensor);
    item->path = IN_GROUPS;
    return item_has_value(item) ? item->value : value_new_opaque(namer->saved->values, "a value that is lost");
}

/* One parameter's copy of its group's options, as flattened keys have it. */
struct flat_options {
    const char *name;
    VEC(struct value) members;
};

/* Gives the group that has these options, which is made if there is none yet. */
static size_t group_with(struct namer *namer, struct optimizer *optimizer, struct value options, struct map *by_text)
{
    json_t *shown = value_to_json(options);
    char *dumped = json_dumps(shown, JSON_SORT_KEYS);
    const char *text = arena_strdup(&namer->saved->arena, dumped ? dumped : "");
    const size_t *known = map_get(by_text, text), next = optimizer->groups.count;
    free(dumped);
    json_decref(shown);
    if (known && value_equal(options, optimizer->groups.at[*known].options))
        return *known;
    map_put(by_text, text, arena_copy(&namer->saved->arena, &next, sizeof next));
    vec_push(&optimizer->groups, (struct saved_group){.options = options});
    return next;
}

/* Parameters whose options are equal share a group. */
static void take_flat_groups(struct namer *namer, struct optimizer *optimizer)
{
    struct pickle *heap = namer->saved->values;
    VEC(struct flat_options *) params = {0};
    struct map by_name = {0}, by_text = {0};
    item_each (item, optimizer->item) {
        const char *rest = text_after(item->name, "param_groups."), *dot = rest ? strrchr(rest, '.') : NULL;
        if (!dot)
            continue;
        const char *name = arena_strndup(&namer->saved->arena, rest, (size_t)(dot - rest));
        struct flat_options *param = map_get(&by_name, name);
        if (!param) {
            param = arena_copy(&namer->saved->arena, &(struct flat_options){.name = name}, sizeof *param);
            map_put(&by_name, name, param);
            vec_push(&params, param);
        }
        vec_push(&param->members, value_new_string(heap, dot + 1));
        vec_push(&param->members, item_value(namer, item, take_option));
    }
    VEC(struct value) *names = xcalloc(params.count, sizeof *names);
    vec_each (each, &params) {
        struct value options = value_new_dict(heap, (*each)->members.at, (*each)->members.count);
        size_t group = group_with(namer, optimizer, options, &by_text);
        vec_push(&names[group], value_new_string(heap, (*each)->name));
        vec_free(&(*each)->members);
    }
    for (size_t g = 0; g < optimizer->groups.count; g++) {
        struct value *options = &optimizer->groups.at[g].options;
        *options = dict_with(heap, *options, "params", value_new_list(heap, names[g].at, names[g].count));
        vec_free(&names[g]);
    }
    namer->saved->order_unreliable |= optimizer->groups.count > 1;
    free(names);
    vec_free(&params);
    map_free(&by_name);
    map_free(&by_text);
}

void unplace(struct item *item)
{
    item->path = NULL;
    item_each (child, item)
        unplace(child);
}

static void take_listed_groups(struct namer *namer, struct optimizer *optimizer, struct item *list)
{
    struct value whole = list->first ? (struct value){0} : take_option(namer, list);
    bool are_groups = list->first || value_is_sequence(whole);
    int64_t number;
    for (size_t g = 0; g < value_length(whole); g++)
        vec_push(&optimizer->groups, (struct saved_group){.options = value_at(whole, g)});
    item_each (group, list) {
        are_groups &= text_to_count(group->name, &number) && (size_t)number == optimizer->groups.count;
        vec_push(&optimizer->groups,
                 (struct saved_group){.options = item_value(namer, group, take_option), .item = group});
    }
    vec_each (group, &optimizer->groups)
        are_groups &= value_is_dict(group->options);
    if (!are_groups) {
        unplace(list);
        optimizer->groups.count = 0;
    }
}

static struct owner *owner_named(struct namer *namer, struct optimizer *optimizer, const char *name)
{
    struct owner *owner = map_get_in(&namer->owners, optimizer->item, name);
    if (!owner) {
        owner = arena_new(&namer->saved->arena, struct owner);
        owner->group = NONE;
        owner->saved_name = arena_strdup(&namer->saved->arena, name);
        if (!text_to_count(name, &owner->id))
            owner->id = -1;
        map_put_in(&namer->owners, optimizer->item, owner->saved_name, owner);
        vec_push(&optimizer->owners, owner);
    }
    return owner;
}

/* A pickled optimizer lists tensors where its state dict has ids, which count through the groups. */
static void number_parameters(struct namer *namer, struct optimizer *optimizer)
{
    struct pickle *heap = namer->saved->values;
    vec_each (group, &optimizer->groups) {
        struct value ids = value_new_list(heap, NULL, 0);
        item_each (parameter, saved_find(namer->saved, group->item, "params")) {
            struct value id = value_new_int(heap, (int64_t)optimizer->owners.count);
            const char *name = arena_format(&namer->saved->arena, "%zu", optimizer->owners.count);
            owner_named(namer, optimizer, name)->parameter = parameter->tensor;
            value_append(heap, ids, &id, 1);
        }
        group->options = dict_with(heap, group->options, "params", ids);
    }
}

static void take_groups(struct namer *namer, struct optimizer *optimizer)
{
    struct item *list =
        optimizer->style == KEYS_NESTED ? saved_find(namer->saved, optimizer->item, "param_groups") : NULL;
    optimizer->groups_style = optimizer->style == KEYS_FLAT ? GROUPS_FLAT
                              : list && !list->first        ? GROUPS_WHOLE
                                                            : GROUPS_NESTED;
    if (optimizer->style == KEYS_FLAT)
        take_flat_groups(namer, optimizer);
    else if (list)
        take_listed_groups(namer, optimizer, list);
    for (size_t g = 0; optimizer->item == namer->saved->optimizer && g < value_length(namer->saved->groups); g++)
        vec_push(&optimizer->groups, (struct saved_group){.options = value_at(namer->saved->groups, g)});
}

/* Makes an owner of each member of the groups. Returns whether any is listed by its name rather than by an id. */
static bool add_members(struct namer *namer, struct optimizer *optimizer)
{
    bool any_name = false;
    vec_each (group, &optimizer->groups) {
        struct value params = value_get(group->options, "params");
        for (size_t i = 0; i < value_length(params); i++) {
            const char *name = value_string(value_at(params, i));
            int64_t id;
            any_name |= name != NULL;
            if (value_int(value_at(params, i), &id))
                name = arena_format(&namer->saved->arena, "%lld", (long long)id);
            if (name)
                owner_named(namer, optimizer, name)->group = group - optimizer->groups.at;
        }
    }
    return any_name;
}

static void add_state(struct namer *namer, struct owner *owner, const char *name, struct item *item)
{
    namer->lost_optimizer |= item->lost;
    if (item->not_dense && !namer->not_dense_state)
        namer->not_dense_state =
            arena_format(&namer->saved->arena, "%s of %s (%s)", name, owner->saved_name, item->not_dense);
    double number;
    if (item->tensor || value_number(item->value, &number))
        vec_push(&owner->states, (struct saved_state){name, item});
    item_each (child, item)
        add_state(namer, owner, arena_format(&namer->saved->arena, "%s.%s", name, child->name), child);
}

static bool is_parameter(const struct namer *namer, const struct optimizer *optimizer, const char *name)
{
    return map_get(&namer->weights_by_saved_name, name) || map_get(&namer->weights_by_fqn, name) ||
           map_get_in(&namer->owners, optimizer->item, name);
}

/* Both halves of "F.S" may hold dots, so F is the longest start that is a known parameter. */
static void add_flat_state(struct namer *namer, struct optimizer *optimizer, const char *rest, struct item *item)
{
    static const char *const megatron_masters[] = {"fp32_param", "param", NULL};
    struct arena *arena = &namer->saved->arena;
    char *name = arena_strdup(arena, rest), *first_dot = strchr(name, '.'), *last_dot = strrchr(name, '.'),
         *dot = last_dot;
    if (!dot)
        return;
    const char *head = arena_strndup(arena, name, (size_t)(first_dot - name));
    bool is_master = text_matches_any(head, megatron_masters);
    if (optimizer->style == KEYS_PREFIXED &&
        (is_master || state_is_known(head) || is_parameter(namer, optimizer, first_dot + 1))) {
        if (item->tensor)
            add_state(namer, owner_named(namer, optimizer, first_dot + 1), is_master ? MASTER : head, item);
        return;
    }
    for (; dot; dot = memrchr(name, '.', (size_t)(dot - name))) {
        *dot = '\0';
        if (is_parameter(namer, optimizer, name))
            break;
    }
    size_t length = (size_t)((dot ? dot : last_dot) - name);
    add_state(namer, owner_named(namer, optimizer, arena_strndup(arena, rest, length)), rest + length + 1, item);
}

/* In a pickled optimizer, the reader has put an id for each key that is one of the groups' tensors. */
static struct owner *owner_of_states(struct namer *namer, struct optimizer *optimizer, const struct item *states)
{
    int64_t id;
    if (!optimizer->is_object)
        return owner_named(namer, optimizer, states->name);
    return value_int(states->saved_name, &id) && id >= 0 && (size_t)id < optimizer->grouped ? optimizer->owners.at[id]
                                                                                            : NULL;
}

void collect_owners(struct namer *namer, struct optimizer *optimizer)
{
    map_put_in(&namer->optimizers_by_item, optimizer->item, "", optimizer);
    take_groups(namer, optimizer);
    if (optimizer->is_object)
        number_parameters(namer, optimizer);
    bool named_in_groups = add_members(namer, optimizer);
    optimizer->grouped = optimizer->owners.count;

    struct item *table = optimizer->style == KEYS_NESTED ? saved_find(namer->saved, optimizer->item, "state") : NULL;
    if (table && value_is_dict(table->value) && value_length(table->value) == 0)
        table->path = IN_GROUPS;
    item_each (item, table) {
        namer->lost_optimizer |= item->lost;
        struct owner *owner = item->first ? owner_of_states(namer, optimizer, item) : NULL;
        if (!owner)
            continue;
        owner->item = item;
        item_each (state, item)
            add_state(namer, owner, state->name, state);
    }
    item_each (item, optimizer->style == KEYS_NESTED ? NULL : optimizer->item) {
        const char *rest =
            optimizer->style == KEYS_FLAT ? text_after(item->name, "state.") : after_state_prefix(item->name);
        if (rest && !item->is_unlisted)
            add_flat_state(namer, optimizer, rest, item);
    }
    optimizer->by_id = !named_in_groups && optimizer->owners.count;
    vec_each (owner, &optimizer->owners)
        optimizer->by_id &= (*owner)->id >= 0;
    namer->lost_optimizer |= optimizer->part->incomplete;
}
