#include "convert/cursor.h"

#include "codec/pickle_json.h"
#include "model/steps.h"

struct cursor cursor_at_extras(const struct model *model)
{
    return (struct cursor){.model = model, .folder = &model_extras(model)->root};
}

struct cursor cursor_at_value(struct value value)
{
    return (struct cursor){.value = value};
}

static struct cursor child_of_folder(struct cursor parent, const char *name)
{
    const struct path_tree *tree = model_extras(parent.model);
    struct cursor child = {.model = parent.model};
    struct buffer escaped = {0};
    path_add_name(&escaped, name);
    const struct path_node *file = path_tree_file(tree, parent.folder, buffer_text(&escaped));
    child.entry = file ? model_extra_at(parent.model, ((const struct entry *)file->thing)->number) : NULL;
    if (child.entry)
        child.value = child.entry->value;
    else
        child.folder = path_tree_folder(tree, parent.folder, buffer_text(&escaped));
    buffer_free(&escaped);
    return child;
}

struct cursor cursor_child(struct cursor parent, const char *name)
{
    if (parent.folder)
        return child_of_folder(parent, name);
    struct value child = value_get(parent.value, name);
    int64_t number;
    if (value_kind(child) == VALUE_ABSENT && text_to_count(name, &number))
        child =
            value_is_dict(parent.value) ? value_get_int(parent.value, number) : value_at(parent.value, (size_t)number);
    parent.value = child;
    return value_kind(child) == VALUE_ABSENT ? (struct cursor){0} : parent;
}

const char *key_text(struct arena *arena, struct value key)
{
    struct buffer text = {0};
    value_key_text(&text, key);
    const char *name = arena_format(arena, "%s", buffer_text(&text));
    buffer_free(&text);
    return name;
}

const char *member_name(struct arena *arena, struct value container, size_t index)
{
    return value_is_dict(container) ? key_text(arena, value_key(container, index)) : arena_format(arena, "%zu", index);
}

void cursor_names(struct cursor parent, struct arena *arena, strings *names)
{
    for (const struct path_node *child = parent.folder ? parent.folder->first : NULL; child; child = child->next)
        vec_push(names, child->name);
    for (size_t i = 0; i < value_length(parent.value); i++)
        vec_push(names, member_name(arena, parent.value, i));
}

bool cursor_exists(struct cursor cursor)
{
    return cursor.folder || cursor.entry || value_kind(cursor.value) != VALUE_ABSENT;
}

struct tensor *cursor_tensor(struct cursor cursor)
{
    return cursor.entry ? cursor.entry->tensor : NULL;
}

bool cursor_number(struct cursor cursor, double *number)
{
    return cursor_tensor(cursor) ? entry_number(cursor.entry, number) : value_number(cursor.value, number);
}
