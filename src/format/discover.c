#include "format/discover.h"

#include "base/checked.h"

static int compare_units(const void *left, const void *right)
{
    const struct unit *a = left, *b = right;
    if (a->role != b->role)
        return compare_i64(a->role, b->role);
    if (a->priority != b->priority)
        return compare_i64(a->priority, b->priority);
    int order = text_compare_natural(a->label, b->label);
    if (order || !a->files.count || !b->files.count)
        return order;
    return text_compare_natural(a->files.at[0].name, b->files.at[0].name);
}

/* Collects the sub-folders in which units have their files. */
static void find_used_folders(struct arena *arena, const units *found, struct map *used)
{
    vec_each (unit, found) {
        map_put(used, unit->folder, unit);
        vec_each (file, &unit->files)
            if (!*unit->folder && strchr(file->name, '/'))
                map_put(used, arena_strndup(arena, file->name, strcspn(file->name, "/")), unit);
    }
}

/* A dangling link is listed among the files, though it may stand for a folder. */
static void add_dangling_links(struct fileset *files, strings *folders)
{
    vec_each (name, &fileset_list(files, "")->files)
        if (!strchr(*name, '.') && filename_is_part_folder(*name) && fileset_list(files, *name)->failure)
            vec_push(folders, *name);
}

static void add_part_folders(struct fileset *files, units *found)
{
    vec_each (unit, found)
        if (unit->is_folder && !*unit->folder)
            return;
    struct map used = {0};
    strings folders = {0};
    find_used_folders(&files->arena, found, &used);
    bool has_model = units_have_usual_model(found);
    vec_each (name, &fileset_list(files, "")->folders)
        if (filename_is_part_folder(*name) && !name_is_temporary(*name) && !map_get(&used, *name))
            vec_push(&folders, *name);
    add_dangling_links(files, &folders);
    vec_each (name, &folders)
        if (!has_model || filename_role(*name) == PART_OPTIMIZER)
            units_find_part(files, *name, found);
    vec_free(&folders);
    map_free(&used);
}

/* The folder above holds the trainer's side files, and perhaps a merged copy of the model. */
static void add_outer_units(struct fileset *files, units *found)
{
    units outer = {0};
    units_find(files, "..", &outer);
    vec_sort(&outer, compare_units);
    vec_each (unit, &outer) {
        bool is_model = unit->role == PART_MAIN && unit->priority != PRIORITY_UNUSUAL;
        if (unit->is_folder || (unit->role != PART_SIDE && !is_model))
            continue;
        unit->is_outer = true;
        unit->label += strlen("../");
        vec_push(found, *unit);
        *unit = (struct unit){0};
    }
    units_free(&outer);
}

void discover_folder(struct fileset *files, units *found)
{
    units_find(files, "", found);
    add_part_folders(files, found);
    vec_sort(found, compare_units);
    if (files->includes_parent)
        add_outer_units(files, found);
}

void discover_optimizer_names(struct arena *arena, const char *model_file, strings *names)
{
    static const char *const words[] = {"optimizer", "optim", "opt"};
    const char *word = strstr(model_file, "model");
    /* A user who names a bare model.pt, or one rank's file, means that file alone. */
    if (!word || text_after(model_file, "model.") || strstr(model_file, "rank"))
        return;
    for (size_t i = 0; i < COUNT_OF(words); i++)
        vec_push(names, arena_format(arena, "%.*s%s%s", (int)(word - model_file), model_file, words[i],
                                     word + strlen("model")));
}

static int discover_file(struct fileset *files, const char *name, units *found, struct error *err)
{
    if (units_find_named(files, name, found, err) < 0)
        return -1;
    strings names = {0};
    const char *optimizer = NULL;
    discover_optimizer_names(&files->arena, name, &names);
    for (size_t i = 0; !optimizer && i < names.count; i++)
        optimizer = listing_find(fileset_list(files, ""), names.at[i]);
    vec_free(&names);
    return optimizer ? units_find_named(files, optimizer, found, err) : 0;
}

int discover_step(struct fileset *files, const char *name, units *found, struct error *err)
{
    struct stat status;
    if (lstat(fileset_join(files, files->root, name), &status) == 0)
        return discover_file(files, name, found, err);
    units_find(files, "", found);
    size_t kept = 0;
    vec_each (unit, found) {
        if (text_is(unit->step, name))
            found->at[kept++] = *unit;
        else
            vec_free(&unit->files);
    }
    found->count = kept;
    vec_sort(found, compare_units);
    return 0;
}

void discover_other_folders(struct fileset *files, const units *found, strings *names)
{
    struct map used = {0};
    vec_each (unit, found)
        if (unit->owns_sub_folders && !*unit->folder)
            return;
    find_used_folders(&files->arena, found, &used);
    vec_each (name, &fileset_list(files, "")->folders)
        if (**name != '.' && !name_is_temporary(*name) && !filename_is_part_folder(*name) && !map_get(&used, *name))
            vec_push(names, *name);
    map_free(&used);
}
