#include "format/format.h"

#include "format/discover.h"

static int (*const READERS[])(struct saved *, const struct unit *, struct error *) = {
    [UNIT_DEEPSPEED] = read_deepspeed, [UNIT_DCP] = read_dcp,
    [UNIT_INDEX] = read_index,         [UNIT_FILES] = read_files,
    [UNIT_RANKS] = read_files,         [UNIT_DCP_SHARDS] = read_files,
    [UNIT_JSON] = read_json,           [UNIT_UNINDEXED] = read_unindexed,
};

static const char *const DEEPSPEED_RANK_FILES[] = {"*_model_states.pt", "*_optim_states.pt", NULL};

/* An index has read it already. */
static bool is_taken(const struct saved *saved, const struct unit *unit)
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
    units found = {0};
    int rc = 0;
    discover_units(saved->files, location->only, &found);
    /* An index goes before the files that it names, whatever their own rank among the units. */
    for (int pass = 0; pass < 2; pass++) {
        vec_each (unit, &found) {
            size_t first = saved->parts.count;
            const char *format = saved->format;
            if (rc < 0 || (unit->kind == UNIT_INDEX) != (pass == 0))
                continue;
            if (is_taken(saved, unit)) {
                note_unlisted(saved, unit);
                continue;
            }
            if (READERS[unit->kind](saved, unit, err) < 0)
                rc = fail(err, err->code, "%s/%s", location->root, arena_strdup(&saved->arena, err->text));
            for (size_t i = first; i < saved->parts.count; i++)
                saved->parts.at[i]->order = (size_t)(unit - found.at);
            saved->format = format && unit != found.at ? format : saved->format;
        }
    }
    units_free(&found);
    if (location->only && text_matches_any(location->only, DEEPSPEED_RANK_FILES))
        problems_add_about(saved->problems, (struct problem){.severity = PROBLEM_NOTE, .file = location->only},
                           "is one rank's file of a DeepSpeed checkpoint; give its folder to see whole tensors");
    saved->format = saved->by_colossalai ? "colossalai" : saved->format;
    saved_sort_parts(saved);
    return rc < 0 ? -1 : check_usable(location, saved, err);
}
