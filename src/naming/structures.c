/* The tree has only flat names. This puts the lists and dicts that a state dict had together again as values, so that
 * an export can give them back as they were saved. */
#include "codec/pickle_build.h"
#include "naming/namer.h"

static bool is_in_order(const struct item *list)
{
    int64_t position = 0, number;
    item_each (child, list)
        if (!text_to_count(child->name, &number) || number != position++)
            return false;
    return true;
}

struct value item_value(struct namer *namer, struct item *item, leaf_reader *read_leaf)
{
    struct pickle *heap = namer->saved->values;
    if (!item->first)
        return read_leaf(namer, item);
    bool is_list = value_is_sequence(item->container);
    if (is_list && !is_in_order(item))
        return value_new_opaque(heap, "a list of which some items are lost");
    VEC(struct value) members = {0};
    item_each (child, item) {
        bool has_key = value_kind(child->saved_name) != VALUE_ABSENT;
        struct value member = item_value(namer, child, read_leaf);
        if (!is_list)
            vec_push(&members, has_key ? child->saved_name : value_new_string(heap, child->name));
        vec_push(&members, member);
    }
    struct value value = value_new_like(heap, item->container, members.at, members.count);
    vec_free(&members);
    return value;
}

static struct value refer_to_entry(struct namer *namer, struct item *item)
{
    if (item->path && item->path != IN_GROUPS)
        return value_new_reference(namer->saved->values, item->path);
    return item_has_value(item) ? item->value : value_new_opaque(namer->saved->values, "a value that is lost");
}

struct value item_template(struct namer *namer, struct item *item)
{
    return item_value(namer, item, refer_to_entry);
}

bool item_has_value(const struct item *item)
{
    return value_kind(item->value) != VALUE_ABSENT;
}

static bool holds_tensor(const struct item *item)
{
    item_each (child, item)
        if (holds_tensor(child))
            return true;
    return item->tensor;
}

static bool is_nested_state(const struct item *state)
{
    return !state->lost && (state->first || !text_after(state->path, "optim/"));
}

/* A dict of the templates of some children; absent if there is none. */
static struct value templates_of(struct namer *namer, const struct item *parent, bool (*is_wanted)(const struct item *))
{
    struct pickle *heap = namer->saved->values;
    VEC(struct value) members = {0};
    item_each (child, parent) {
        if (!is_wanted(child))
            continue;
        struct value template = item_template(namer, child);
        vec_push(&members, value_kind(child->saved_name) == VALUE_ABSENT ? value_new_string(heap, child->name)
                                                                         : child->saved_name);
        vec_push(&members, template);
    }
    struct value dict = members.count ? value_new_dict(heap, members.at, members.count) : (struct value){0};
    vec_free(&members);
    return dict;
}

struct value nested_states_of(struct namer *namer, const struct owner *owner)
{
    return templates_of(namer, owner->item, is_nested_state);
}

static bool is_tensor_option(const struct item *option)
{
    return !text_is(option->name, "params") && holds_tensor(option);
}

struct value tensor_options_of(struct namer *namer, const struct item *group)
{
    return templates_of(namer, group, is_tensor_option);
}

struct value module_metadata_of(struct namer *namer)
{
    struct pickle *heap = namer->saved->values;
    struct arena *arena = &namer->saved->arena;
    struct value metadata = namer->model ? value_field(namer->model->container, "_metadata") : (struct value){0};
    if (!value_is_dict(metadata))
        return (struct value){0};
    VEC(struct value) members = {0};
    for (size_t i = 0; i < value_length(metadata); i++) {
        const char *saved_name = value_string(value_key(metadata, i));
        const char *name = saved_name ? shorten_like_weights(namer, arena_format(arena, "%s.", saved_name)) : NULL;
        if (!name)
            continue;
        vec_push(&members, value_new_string(heap, arena_strndup(arena, name, *name ? strlen(name) - 1 : 0)));
        vec_push(&members, value_at(metadata, i));
    }
    struct value shortened = value_new_like(heap, metadata, members.at, members.count);
    vec_free(&members);
    return shortened;
}
