#include "format/saved.h"

#include "format/claims.h"

void saved_init(struct saved *saved, struct fileset *files, struct problems *problems)
{
    *saved = (struct saved){.files = files, .problems = problems, .values = pickle_new()};
}

void saved_free(struct saved *saved)
{
    vec_each (item, &saved->items)
        claims_drop(*item);
    vec_each (tensor, &saved->tensors)
        tensor_release(*tensor);
    vec_free(&saved->items);
    vec_free(&saved->tensors);
    vec_free(&saved->parts);
    vec_free(&saved->dcp_keys);
    vec_free(&saved->dcp_rank_keys);
    map_free(&saved->children);
    pickle_free(saved->values);
    arena_free(&saved->arena);
}

static struct item *new_item(struct saved *saved, struct item *parent, const char *name)
{
    struct item *item = arena_new(&saved->arena, struct item);
    item->name = arena_strdup(&saved->arena, name);
    item->parent = parent;
    vec_push(&saved->items, item);
    if (parent) {
        *(parent->last ? &parent->last->next : &parent->first) = item;
        parent->last = item;
        map_put_in(&saved->children, parent, item->name, item);
    }
    return item;
}

struct part *saved_add_part(struct saved *saved, const char *label, enum part_role role)
{
    struct part *part = arena_new(&saved->arena, struct part);
    *part = (struct part){.role = role, .root = new_item(saved, NULL, label)};
    part->label = part->root->name;
    part->root->is_side_root = role == PART_SIDE;
    vec_push(&saved->parts, part);
    return part;
}

void saved_sort_parts(struct saved *saved)
{
    struct part **parts = saved->parts.at;
    for (size_t i = 1; i < saved->parts.count; i++) { /* stable, and all but sorted already */
        struct part *part = parts[i];
        size_t at = i;
        for (; at > 0 && parts[at - 1]->order > part->order; at--)
            parts[at] = parts[at - 1];
        parts[at] = part;
    }
}

struct item *saved_find(const struct saved *saved, const struct item *parent, const char *name)
{
    return parent ? map_get_in(&saved->children, parent, name) : NULL;
}

struct item *saved_child(struct saved *saved, struct item *parent, const char *name)
{
    struct item *item = saved_find(saved, parent, name);
    return item ? item : new_item(saved, parent, name);
}

struct item *saved_new_child(struct saved *saved, struct item *parent, const char *name)
{
    const char *unused = name;
    while (saved_find(saved, parent, unused))
        unused = arena_format(&saved->arena, "%s (%zu)", unused, saved->items.count);
    struct item *item = new_item(saved, parent, unused);
    if (unused != name)
        item->saved_name = value_new_string(saved->values, name);
    return item;
}

struct tensor *saved_new_tensor(struct saved *saved, enum dtype dtype, const struct shape *shape)
{
    struct tensor *tensor = arena_new(&saved->arena, struct tensor);
    tensor_init(tensor, dtype, shape);
    vec_push(&saved->tensors, tensor);
    return tensor;
}

struct tensor *saved_tensor_of(struct saved *saved, const struct array *array, int rank)
{
    struct tensor *tensor = saved_new_tensor(saved, array->dtype, &array->shape);
    struct box box = box_whole(&array->shape);
    tensor_add_piece(tensor, &saved->arena, &box, source_of_array(array, &saved->arena), rank);
    return tensor;
}

void saved_note_not_dense(struct saved *saved, struct item *item, const char *kind)
{
    struct buffer key = {0};
    item_dotted(item, NULL, &key);
    item->not_dense = arena_strdup(&saved->arena, kind);
    problems_add(saved->problems, PROBLEM_NOTE,
                 "%s: is not a dense tensor of a known dtype (%s), so what was saved of it is under extra/",
                 buffer_text(&key), kind);
    buffer_free(&key);
}

void saved_note_loss(struct saved *saved, const struct error *err)
{
    if (!saved->first_loss.code)
        saved->first_loss = *err;
    problems_add_error(saved->problems, PROBLEM_DAMAGE, err);
}

int saved_check_keys(size_t count, const char *file, struct error *err)
{
    if (count > MAX_ITEMS)
        return fail_file(err, PAST_LIMIT, file, "the checkpoint is past the limit of %zu keys", MAX_ITEMS);
    return 0;
}

int saved_check_size(const struct saved *saved, size_t more_pieces, const char *file, struct error *err)
{
    if (saved_check_keys(saved->items.count, file, err) < 0)
        return -1;
    if (more_pieces > MAX_PIECES || saved->piece_count + more_pieces > MAX_PIECES)
        return fail_file(err, PAST_LIMIT, file, "the checkpoint is past the limit of %zu shards", MAX_PIECES);
    return 0;
}

void item_dotted(const struct item *item, const struct item *top, struct buffer *out)
{
    if (item == top || !item->parent)
        return;
    item_dotted(item->parent, top, out);
    if (item->parent != top && item->parent->parent)
        buffer_char(out, '.');
    buffer_puts(out, item->name);
}
