/* The tree has only flat names and tensors. This records what a state dict had beyond that, so that an export can
 * build it again; naming.h gives the form. */
#include "base/checked.h"
#include "catalog/namer.h"
#include "codec/pickle_json.h"

static json_t *template_of(const struct item *item)
{
    if (item->tensor || (item->value.ref && text_after(item->path, "optim/")))
        return json_text(item->path);
    if (item->value.ref)
        return json_pack("{s:o,s:o}", "value", value_to_json(item->value), "path", json_text(item->path));
    bool is_list = value_is_sequence(item->container), has_odd_keys = false;
    item_each (child, item)
        has_odd_keys |= !is_list && child->saved_name.ref && !value_string(child->saved_name);
    if (!item->first || has_odd_keys)
        return json_null();
    json_t *members = is_list ? json_array() : json_object();
    item_each (child, item) {
        int64_t position;
        bool in_place = text_to_count(child->name, &position) && position == (int64_t)json_array_size(members);
        if (is_list)
            json_array_append_new(members, in_place ? template_of(child) : json_null());
        else
            json_object_set_new(members, child->name, *child->name == '$' ? json_null() : template_of(child));
    }
    return is_list ? members : json_pack("{s:o}", "dict", members);
}

static json_t *member_of(json_t *object, const char *key)
{
    if (!json_object_get(object, key))
        json_object_set_new(object, key, json_object());
    return json_object_get(object, key);
}

static bool holds_tensor(const struct item *item)
{
    item_each (child, item)
        if (holds_tensor(child))
            return true;
    return item->tensor;
}

static void describe_states(const struct optimizer *optimizer, json_t *states)
{
    vec_each (owner, &optimizer->owners)
        item_each (state, (*owner)->item)
            if (!state->lost && (state->first || !text_after(state->path, "optim/")))
                json_object_set_new(member_of(states, (*owner)->fqn), state->name, template_of(state));
}

static void describe_options(const struct namer *namer, const struct optimizer *optimizer, json_t *options)
{
    size_t first = json_array_size(options);
    for (size_t g = 0; g < json_array_size(optimizer->groups); g++)
        json_array_append_new(options, json_object());
    item_each (group, saved_find(namer->saved, optimizer->item, "param_groups")) {
        int64_t number;
        item_each (option, text_to_count(group->name, &number) ? group : NULL)
            if (holds_tensor(option))
                json_object_set_new(json_array_get(options, first + (size_t)number), option->name, template_of(option));
    }
}

static void describe_extra_state(struct namer *namer, json_t *model)
{
    struct arena *arena = &namer->saved->arena;
    VEC(const struct item *) items = {0};
    strings names = {0};
    vec_each (weight, &namer->weights) /* they decide which prefixes go */
        vec_push(&names, weight->saved_name);
    item_each (item, namer->model) {
        if (!item->tensor && text_is(text_last(item->name, '.'), "_extra_state")) {
            vec_push(&items, item);
            vec_push(&names, item->name);
        }
    }
    if (items.count)
        shorten_names(arena, names.at, names.count);
    for (size_t i = 0; i < items.count; i++)
        json_object_set_new(model, names.at[namer->weights.count + i], template_of(items.at[i]));
    vec_free(&items);
    vec_free(&names);
}

json_t *describe_structures(struct namer *namer)
{
    json_t *structures = json_pack("{s:{},s:{},s:[]}", "model", "states", "options");
    describe_extra_state(namer, json_object_get(structures, "model"));
    vec_each (optimizer, &namer->optimizers) {
        if (optimizer->is_placed) {
            describe_states(optimizer, json_object_get(structures, "states"));
            describe_options(namer, optimizer, json_object_get(structures, "options"));
        }
    }
    return structures;
}
