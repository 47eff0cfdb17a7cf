#include "format/format.h"

#include "format/discover.h"
#include "format/table.h"

/* Whether an index has read some of the unit's files already. */
static bool was_read(const struct saved *saved, const struct unit *unit)
{
    vec_each (file, &unit->files)
        if (map_get(&saved->files->files_by_name, fileset_join(saved->files, unit->folder, file->name)))
            return true;
    return false;
}

static void note_unlisted(struct saved *saved, const struct unit *unit)
{
    vec_each (file, &unit->files) {
        const char *path = fileset_join(saved->files, unit->folder, file->name);
        if (!map_get(&saved->files->files_by_name, path))
            problems_add_about(saved->problems, (struct problem){.severity = PROBLEM_NOTE, .file = path},
                               "is not read, since the index does not list it; it or the index is from another save");
    }
}

/* Nothing that is wrong with these files costs the checkpoint itself. A copy of the model is read only for its
 * problems, since it would show every weight a second time. */
static void read_outer_unit(struct saved *saved, const struct unit *unit)
{
    struct saved copy;
    struct error err, first_loss = saved->first_loss;
    saved_init(&copy, saved->files, saved->problems);
    if (unit->format->read(unit->role == PART_SIDE ? saved : &copy, unit, &err) < 0)
        problems_add_error(saved->problems, PROBLEM_NOTE, &err);
    saved_free(&copy);
    saved->first_loss = first_loss;
}

static int read_unit(struct saved *saved, const struct unit *unit, size_t order, struct error *err)
{
    size_t first = saved->parts.count;
    const char *format = saved->format;
    if (was_read(saved, unit)) {
        note_unlisted(saved, unit);
        return 0;
    }
    if (unit->is_outer)
        read_outer_unit(saved, unit);
    else if (unit->format->read(saved, unit, err) < 0)
        return fail(err, err->code, "%s/%s", saved->files->root, arena_strdup(&saved->arena, err->text));
    for (size_t i = first; i < saved->parts.count; i++)
        saved->parts.at[i]->order = order;
    if (format && order > 0) /* The likeliest model gives the checkpoint its format. */
        saved->format = format;
    return 0;
}

static bool is_unit_folder(const units *found, const char *folder)
{
    vec_each (unit, found)
        if (unit->is_folder && text_is(unit->folder, folder))
            return true;
    return false;
}

/* A reader may look into folders that are not units, and one that it could not list may have held anything. The root
 * is listed for a single file only to find that file's optimizer. */
static void note_unlistable(struct saved *saved, const units *found)
{
    struct error err;
    vec_each (listing, &saved->files->listings) {
        if (listing_check(*listing, &err) == 0 || is_unit_folder(found, (*listing)->folder))
            continue;
        saved_note_loss(saved, &err);
        saved->lost_optimizer = true;
        vec_each (part, &saved->parts)
            (*part)->incomplete |= (*part)->role == PART_MAIN && *(*listing)->folder;
    }
}

static int read_units(struct saved *saved, const units *found, struct error *err)
{
    for (size_t i = 0; i < found->count; i++)
        if (found->at[i].is_index && read_unit(saved, &found->at[i], i, err) < 0)
            return -1;
    for (size_t i = 0; i < found->count; i++)
        if (!found->at[i].is_index && read_unit(saved, &found->at[i], i, err) < 0)
            return -1;
    note_unlistable(saved, found);
    format_each (format)
        if ((*format)->recognise && (*format)->recognise(saved, err) < 0)
            return -1;
    if (saved->writer)
        saved->format = saved->writer;
    saved_sort_parts(saved);
    return 0;
}

static bool holds_something(const struct item *item)
{
    item_each (child, item)
        if (holds_something(child))
            return true;
    return item->tensor || (item->value.ref && text_is(item->name, "param_groups"));
}

static int check_usable(const struct location *location, const struct saved *saved, struct error *err)
{
    vec_each (part, &saved->parts)
        if (((*part)->role != PART_SIDE || !saved->first_loss.code) && holds_something((*part)->root))
            return 0;
    if (saved->first_loss.code)
        return fail(err, saved->first_loss.code, "%s/%s", location->root, saved->first_loss.text);
    char *path = location_path(location);
    error_set(err, EINVAL, "%s: is not a checkpoint: it holds no tensor", path);
    free(path);
    return -1;
}

int format_read(const struct location *location, struct saved *saved, struct error *err)
{
    __attribute__((cleanup(units_free))) units found = {0};
    if (!location->only)
        discover_folder(saved->files, &found);
    else if (discover_step(saved->files, location->only, &found, err) < 0)
        return -1;
    if (read_units(saved, &found, err) < 0)
        return -1;
    return check_usable(location, saved, err);
}
