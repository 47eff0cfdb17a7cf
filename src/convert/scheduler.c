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

struct search {
    struct cursor first;
    int count;
    struct arena arena;
};

/* Each rank may have a copy, and the Trainer saves DeepSpeed's twice. Two in one list are two, even if they are equal.
 */
static void find_below(struct search *search, struct cursor cursor, int depth)
{
    enum { DEEPEST = 5, MOST_MEMBERS = 64 };
    static const char *const settings[] = {"*args", "*config", "hyper_param*", "hparams", NULL};
    if (is_scheduler(cursor)) {
        search->count += !search->count || cursor.folder || cursor.entry == search->first.entry ||
                         !value_equal(cursor.value, search->first.value);
        search->first = cursor_exists(search->first) ? search->first : cursor;
        return;
    }
    strings names = {0};
    if (depth < DEEPEST && value_length(cursor.value) <= MOST_MEMBERS)
        cursor_names(cursor, &search->arena, &names);
    for (size_t i = 0; i < names.count && search->count < 2; i++)
        if (!text_matches_any(names.at[i], settings) && !(search->count && text_after(names.at[i], "rank")) &&
            (cursor.folder || i < 2 || strstr(names.at[i], "sched")))
            find_below(search, cursor_child(cursor, names.at[i]), depth + 1);
    vec_free(&names);
}

static struct search search_in(const struct model *model)
{
    struct search search = {0};
    find_below(&search, cursor_at_extras(model), 0);
    arena_free(&search.arena);
    return search;
}

struct cursor scheduler_find(const struct model *model)
{
    return search_in(model).first;
}

int scheduler_count(const struct model *model)
{
    return search_in(model).count;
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

static bool is_uniform(struct value list)
{
    for (size_t i = 1; i < value_length(list); i++)
        if (!value_equal(value_at(list, 0), value_at(list, i)))
            return false;
    return value_length(list) > 0;
}

/* Where options were saved for each parameter, groups with equal options show as one. The template's own item then
 * tells which of those it stands for. Absent if that leaves a doubt. */
static struct value option_for_item(const struct fit *fit, const char *option, struct value item)
{
    struct value found = {0};
    for (size_t g = 0; g < fit->model->groups.count; g++) {
        struct value fitted = value_get(fit->model->groups.at[g].options, option);
        if (!value_equal(item, value_get(fit->template->groups.at[g].options, option)))
            continue;
        if (value_is_set(found) && !value_equal(found, fitted))
            return (struct value){0};
        found = fitted;
    }
    return found;
}

struct value scheduler_group_list(const struct fit *fit, const char *key, struct value ours, struct value theirs,
                                  struct pickle *heap, const char **doubt)
{
    const char *option = text_is(key, "base_lrs") ? "initial_lr" : text_is(key, "_last_lr") ? "lr" : NULL;
    if (!fit->model || !text_matches_any(key, GROUP_LISTS) || !value_is_sequence(theirs) ||
        fit->model->from->optimizers.count != 1)
        return (struct value){0};
    bool follows_theirs = value_length(theirs) == fit->model->groups.count;
    bool follows_ours = follows_theirs && value_is_sequence(ours) && value_length(ours) == fit->source->groups.count;
    struct value list = value_new_list(heap, NULL, 0);
    for (size_t g = 0; g < value_length(theirs); g++) {
        struct value item = follows_ours       ? value_at(ours, (size_t)fit->source_group[g])
                            : is_uniform(ours) ? value_at(ours, 0)
                            : !option          ? (struct value){0}
                            : follows_theirs   ? value_get(fit->model->groups.at[g].options, option)
                                               : option_for_item(fit, option, value_at(theirs, g));
        if (value_kind(item) == VALUE_ABSENT && !follows_ours && value_is_set(ours) && !text_is(key, "_last_lr"))
            *doubt = "has an item for each group, and the files do not show which of the source's goes where";
        value_append(heap, list, (struct value[]){value_kind(item) == VALUE_ABSENT ? value_at(theirs, g) : item}, 1);
    }
    return list;
}
