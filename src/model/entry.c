#include "model/entry.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <xxhash.h>

#include "tensor/derive.h"

enum { LONGEST_STEM = 200, HASH_DIGITS = 16 };

bool entry_is_present(const struct entry *entry)
{
    return entry->tensor && entry->origin != ORIGIN_MISSING;
}

int entry_axis_along(const struct entry *entry, int param_axis)
{
    struct shape unused;
    int8_t axes[MAX_AXES];
    state_shape(entry->form, &(struct shape){.ndim = entry->param_ndim}, &unused, axes);
    return param_axis < entry->param_ndim ? axes[param_axis] : -1;
}

static int compare_paths(const void *a, const void *b)
{
    return text_compare_natural((*(const struct entry *const *)a)->path, (*(const struct entry *const *)b)->path);
}

void entries_sort(entry_list *list)
{
    size_t in_order = 1; /* A list that is sorted already is common, and one pass shows it. */
    while (in_order < list->count && compare_paths(&list->at[in_order - 1], &list->at[in_order]) <= 0)
        in_order++;
    if (in_order < list->count)
        vec_sort(list, compare_paths);
}

bool entry_is_called(const struct entry *entry, const char *name)
{
    return text_is(text_last(entry->path, '/'), name) ||
           (entry->former_path && text_is(text_last(entry->former_path, '/'), name));
}

const char *entry_origin_name(const struct entry *entry)
{
    static const char *const names[] = {"saved", "primed", "written", "partial", "missing", "edited"};
    return entry->tensor && tensor_is_damaged(entry->tensor) ? "damaged" : names[entry->origin];
}

const char *named_by_name(enum named_by named_by)
{
    static const char *const names[] = {"saved", "user", "order", "none", "architecture"};
    return names[named_by];
}

void path_add_name(struct buffer *path, const char *name)
{
    size_t start = path->length;
    bool leads = *name == '.' || *name == '#';
    if (leads)
        buffer_printf(path, "%%%02X", *name);
    text_escape(path, name + leads, "/%@~");
    if (!*name)
        buffer_char(path, '%');
    if (path->length - start <= LONGEST_STEM)
        return;
    const char *stem = buffer_text(path) + start;
    size_t kept = LONGEST_STEM - 1 - HASH_DIGITS;
    while ((stem[kept] & 0xc0) == 0x80 || stem[kept - 1] == '%' || stem[kept - 2] == '%') /* not within a character */
        kept--;
    path->length = start + kept;
    buffer_printf(path, "~%016" PRIx64, (uint64_t)XXH3_64bits(name, strlen(name)));
}

bool fqn_is_id(const char *fqn)
{
    int64_t id;
    return *fqn == '#' && text_to_count(fqn + 1, &id);
}

static const char *finish(struct arena *arena, struct buffer *path)
{
    const char *text = arena_strndup(arena, path->data, path->length);
    buffer_free(path);
    return text;
}

const char *path_of_weight(struct arena *arena, const char *fqn)
{
    struct buffer path = {0};
    buffer_puts(&path, "model/");
    path_add_name(&path, fqn);
    return finish(arena, &path);
}

const char *path_of_state(struct arena *arena, const char *fqn, const char *state)
{
    struct buffer path = {0};
    buffer_puts(&path, "optim/");
    if (fqn_is_id(fqn))
        buffer_puts(&path, fqn);
    else
        path_add_name(&path, fqn);
    if (state) {
        buffer_char(&path, '/');
        path_add_name(&path, state);
    }
    return finish(arena, &path);
}

bool glob_matches(const char *glob, const char *path)
{
    const char *rest = text_after(path, glob);
    return (rest && (!*rest || *rest == '/')) || fnmatch(glob, path, 0) == 0;
}

bool globs_match(const strings *globs, const char *path)
{
    vec_each (glob, globs)
        if (glob_matches(*glob, path))
            return true;
    return false;
}
