/* Reads an optimizer's groups, and sorts its states by the parameter that they belong to. */
#include <math.h>

#include "base/checked.h"
#include "catalog/namer.h"
#include "catalog/states.h"
#include "codec/pickle_json.h"
#include "tensor/region.h"

static const char IN_GROUPS[] = "param_groups.json";

static json_t *number_of(struct tensor *tensor)
{
    struct region region = region_whole(tensor);
    struct error ignored;
    double number;
    if (shape_count(&tensor->shape) != 1 || region_read_number(&region, &number, &ignored) < 0)
        return json_pack("{s:s}", "$tensor", shape_text(&tensor->shape).text);
    return dtype_is_float(tensor->dtype) ? json_number(number)
                                         : json_integer((json_int_t)fmin(fmax(number, -0x1p62), 0x1p62));
}

/* An option that was a tensor gives its value here, and stays a tensor under extra/. */
static json_t *take_json(struct namer *namer, struct item *item)
{
    namer->lost_optimizer |= item->lost;
    if (item->tensor)
        return number_of(item->tensor);
    if (item->value.ref || item->lost) {
        item->path = IN_GROUPS;
        return item->value.ref ? value_to_json(item->value) : NULL;
    }
    int64_t position = 0, number;
    bool is_list = true;
    item_each (child, item)
        is_list &= text_to_count(child->name, &number) && number == position++;
    json_t *value = is_list ? json_array() : json_object();
    item_each (child, item) {
        json_t *member = take_json(namer, child);
        if (is_list)
            json_array_append_new(value, member);
        else
            json_object_set_new(value, child->name, member);
    }
    return value;
}

/* Flattened, each parameter has its own copy of its group's options. Parameters with equal ones share a group. */
static json_t *take_flat_groups(struct namer *namer, const struct optimizer *optimizer)
{
    json_t *by_name = json_object(), *by_options = json_object(), *groups = json_array(), *options;
    item_each (item, optimizer->item) {
        const char *rest = text_after(item->name, "param_groups."), *dot = rest ? strrchr(rest, '.') : NULL;
        if (!dot)
            continue;
        const char *name = arena_strndup(&namer->saved->arena, rest, (size_t)(dot - rest));
        if (!json_object_get(by_name, name))
            json_object_set_new(by_name, name, json_object());
        json_object_set_new(json_object_get(by_name, name), dot + 1, take_json(namer, item));
    }
    const char *name;
    json_object_foreach (by_name, name, options) {
        char *text = json_dumps(options, JSON_SORT_KEYS);
        if (text && !json_object_get(by_options, text)) {
            json_object_set_new(options, "params", json_array());
            json_object_set(by_options, text, options);
            json_array_append(groups, options);
        }
        json_array_append_new(json_object_get(json_object_get(by_options, text), "params"), json_string(name));
        free(text);
    }
    json_decref(by_name);
    json_decref(by_options);
    namer->saved->order_unreliable |= json_array_size(groups) > 1;
    return groups;
}

static bool are_groups(const json_t *groups)
{
    for (size_t g = 0; g < json_array_size(groups); g++)
        if (!json_is_object(json_array_get(groups, g)))
            return false;
    return json_is_array(groups);
}

void unplace(struct item *item)
{
    item->path = NULL;
    item_each (child, item)
        unplace(child);
}

static void take_groups(struct namer *namer, struct optimizer *optimizer)
{
    struct item *item =
        optimizer->style == KEYS_NESTED ? saved_find(namer->saved, optimizer->item, "param_groups") : NULL;
    optimizer->groups_as = optimizer->style == KEYS_FLAT ? "flat" : item && !item->first ? "whole" : "nested";
    optimizer->groups = optimizer->style == KEYS_FLAT ? take_flat_groups(namer, optimizer)
                        : item                        ? take_json(namer, item)
                                                      : NULL;
    if (are_groups(optimizer->groups))
        return;
    if (item)
        unplace(item);
    json_decref(optimizer->groups);
    optimizer->groups = json_array();
}

static struct owner *owner_named(struct namer *namer, struct optimizer *optimizer, const char *name)
{
    struct owner *owner = map_get_in(&namer->owners, optimizer->item, name);
    if (!owner) {
        owner = arena_new(&namer->saved->arena, struct owner);
        owner->saved_name = arena_strdup(&namer->saved->arena, name);
        if (!text_to_count(name, &owner->id))
            owner->id = -1;
        map_put_in(&namer->owners, optimizer->item, owner->saved_name, owner);
        vec_push(&optimizer->owners, owner);
    }
    return owner;
}

struct owner *owner_of_param(struct namer *namer, struct optimizer *optimizer, const json_t *param)
{
    if (json_is_integer(param))
        return owner_named(namer, optimizer, arena_format(&namer->saved->arena, "%lld", json_integer_value(param)));
    return json_is_string(param) ? owner_named(namer, optimizer, json_string_value(param)) : NULL;
}

static void add_state(struct namer *namer, struct owner *owner, const char *name, struct item *item)
{
    namer->lost_optimizer |= item->lost;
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

void collect_owners(struct namer *namer, struct optimizer *optimizer)
{
    const json_t *group, *param;
    size_t g, i;
    bool named_in_groups = false;
    take_groups(namer, optimizer);
    json_array_foreach (optimizer->groups, g, group) {
        json_array_foreach (json_object_get(group, "params"), i, param) {
            named_in_groups |= json_is_string(param);
            owner_of_param(namer, optimizer, param);
        }
    }
    optimizer->grouped = optimizer->owners.count;

    struct item *table = optimizer->style == KEYS_NESTED ? saved_find(namer->saved, optimizer->item, "state") : NULL;
    if (table && value_kind(table->value) == VALUE_DICT && value_length(table->value) == 0)
        table->path = IN_GROUPS;
    item_each (item, table) {
        namer->lost_optimizer |= item->lost;
        if (item->first)
            owner_named(namer, optimizer, item->name)->item = item;
        item_each (state, item)
            add_state(namer, owner_named(namer, optimizer, item->name), state->name, state);
    }
    item_each (item, optimizer->style == KEYS_NESTED ? NULL : optimizer->item) {
        const char *rest =
            optimizer->style == KEYS_FLAT ? text_after(item->name, "state.") : after_state_prefix(item->name);
        if (rest)
            add_flat_state(namer, optimizer, rest, item);
    }
    optimizer->by_id = !named_in_groups && optimizer->owners.count;
    vec_each (owner, &optimizer->owners)
        optimizer->by_id &= (*owner)->id >= 0;
    namer->lost_optimizer |= optimizer->part->incomplete;
}
