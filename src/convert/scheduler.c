#include "convert/scheduler.h"

#include "base/checked.h"
#include "codec/pickle_build.h"

static const char *const SIGNS[] = {"last_epoch", "last_batch_iteration", "_schedulers"};
static const char *const COUNTS[] = {"last_epoch", "last_batch_iteration", "_step_count", NULL};
/* Any class may have these, depending on the release of torch and on the format. */
static const char *const COMMON[] = {"last_epoch", "_step_count", "base_lrs",    "_last_lr",
                                     "lr_lambdas", "verbose",     "_is_initial", "_get_lr_called_within_step",
                                     NULL};
static const char *const GROUP_LISTS[] = {"*_lrs", "_last_lr", "lr_lambdas", "*_momentums", NULL};

bool is_scheduler(struct cursor cursor)
{
    for (size_t i = 0; i < COUNT_OF(SIGNS); i++)
        if (cursor_exists(cursor_child(cursor, SIGNS[i])))
            return true;
    return false;
}

static struct cursor find_below(struct cursor cursor, struct arena *arena, int depth)
{
    enum { DEEPEST = 5, MOST_MEMBERS = 64 };
    static const char *const settings[] = {"*args", "*config", "hyper_param*", "hparams", NULL};
    if (is_scheduler(cursor))
        return cursor;
    struct cursor found = {0};
    strings names = {0};
    if (depth < DEEPEST && value_length(cursor.value) <= MOST_MEMBERS)
        cursor_names(cursor, arena, &names);
    for (size_t i = 0; i < names.count && !cursor_exists(found); i++)
        if (!text_matches_any(names.at[i], settings) &&
            (cursor.folder || names.count == 1 || i == 0 || strstr(names.at[i], "sched")))
            found = find_below(cursor_child(cursor, names.at[i]), arena, depth + 1);
    vec_free(&names);
    return found;
}

struct cursor scheduler_find(const struct model *model)
{
    struct arena arena = {0};
    struct cursor found = find_below(cursor_at_extras(model), &arena, 0);
    arena_free(&arena);
    return found;
}

bool scheduler_counts(const char *key)
{
    return text_matches_any(key, COUNTS);
}

bool scheduler_can_lack(const char *key)
{
    return text_matches_any(key, COMMON);
}

/* A Counter of milestones is compared by its keys too, since DCP makes a key of each. */
static const char *key_only_in(struct cursor having, struct cursor other, struct arena *arena, int depth)
{
    enum { DEEPEST = 8, MOST_INNER = 64 };
    const char *found = NULL;
    strings names = {0};
    cursor_names(having, arena, &names);
    for (size_t i = 0; i < names.count && !found; i++) {
        struct cursor child = cursor_child(having, names.at[i]), counterpart = cursor_child(other, names.at[i]);
        bool is_empty_dict = value_is_dict(child.value) && !value_length(child.value);
        bool is_inner =
            text_is(names.at[i], "_schedulers") || is_scheduler(child) || child.folder || counterpart.folder;
        if (!cursor_exists(counterpart) && !scheduler_can_lack(names.at[i]) && !is_empty_dict)
            found = names.at[i];
        else if (is_inner && !scheduler_can_lack(names.at[i]) && depth < DEEPEST && i < MOST_INNER)
            found = key_only_in(child, counterpart, arena, depth + 1);
    }
    vec_free(&names);
    return found;
}

const char *scheduler_mismatch(struct cursor ours, struct cursor theirs, struct arena *arena)
{
    const char *key = key_only_in(ours, theirs, arena, 0);
    return key ? key : key_only_in(theirs, ours, arena, 0);
}

struct value scheduler_group_list(const struct fit *fit, const char *key, struct value ours, struct value theirs,
                                  struct pickle *heap)
{
    const char *option = text_is(key, "base_lrs") ? "initial_lr" : text_is(key, "_last_lr") ? "lr" : NULL;
    bool has_ours = value_length(ours) == fit->source->groups.count && value_is_sequence(ours);
    if (!fit->model || !text_matches_any(key, GROUP_LISTS) || !value_is_sequence(theirs) ||
        value_length(theirs) != fit->model->groups.count || !(has_ours || (option && !value_is_set(ours))))
        return (struct value){0};
    struct value list = value_new_list(heap, NULL, 0);
    for (size_t g = 0; g < fit->model->groups.count; g++) {
        struct value item = !has_ours ? value_get(fit->model->groups.at[g].options, option)
                                      : value_at(ours, (size_t)fit->source_group[g]);
        item = value_kind(item) == VALUE_ABSENT ? value_at(theirs, g) : item;
        value_append(heap, list, &item, 1);
    }
    return list;
}
