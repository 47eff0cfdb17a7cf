/* The steps of a run folder, and how to tell that a save is still being written. */
#include "base/checked.h"
#include "base/threads.h"
#include "codec/safetensors.h"
#include "codec/sniff.h"
#include "codec/zip.h"
#include "format/discover.h"
#include "format/format.h"

/* A save that has not changed for this long is not in progress but damaged, and damage is shown. */
#define QUIET_NS (600 * 1000000000LL)

bool file_is_whole(struct file *file)
{
    struct window window = window_whole(file);
    struct safetensors image;
    struct error ignored;
    enum content content = sniff_content(window);
    if (content != CONTENT_SAFETENSORS)
        return content == CONTENT_ZIP ? zip_is_complete(window) : content != CONTENT_OTHER;
    bool whole = safetensors_open(&image, window, &ignored) == 0 && image.complete;
    safetensors_close(&image);
    return whole;
}

/* DCP renames its metadata into place last. */
static bool dcp_is_complete(const struct listing *listing)
{
    int64_t numbers[2], ranks = 0, described = 0;
    vec_each (name, &listing->files) {
        described += text_scan(*name, "__#.metadata", numbers);
        ranks += text_scan(*name, "__#_#.distcp", numbers) && numbers[1] == 0;
    }
    return listing_find(listing, ".metadata") || (described && described >= ranks);
}

static bool has_index(const units *all, const struct unit *shards)
{
    vec_each (unit, all)
        if (unit->kind == UNIT_INDEX && unit->role == shards->role && text_is(unit->folder, shards->folder))
            return true;
    return false;
}

static bool unit_is_complete(struct fileset *files, const units *all, const struct unit *unit)
{
    if (unit->kind == UNIT_UNINDEXED && !has_index(all, unit)) /* which is written last */
        return false;
    if (unit->kind == UNIT_DCP)
        return dcp_is_complete(fileset_list(files, unit->folder));
    if (unit->kind == UNIT_DEEPSPEED)
        return deepspeed_is_complete(files, unit->folder);
    vec_each (file, &unit->files)
        if (unit->kind != UNIT_INDEX && unit->kind != UNIT_JSON &&
            !file_is_whole(fileset_add(files, unit->folder, file->name)))
            return false;
    return (int64_t)unit->files.count >= unit->expected;
}

static int64_t last_change(struct fileset *files)
{
    int64_t newest = 0;
    vec_each (file, &files->files)
        newest = max_i64(newest, (*file)->stamp.ctime_ns);
    vec_each (listing, &files->listings) {
        struct stat status;
        if (stat(fileset_join(files, files->root, (*listing)->folder), &status) == 0)
            newest = max_i64(newest, timespec_ns(status.st_ctim));
    }
    return newest;
}

static bool is_in_progress(const struct location *location)
{
    struct fileset files;
    units found = {0};
    bool complete = true, unsaved_dcp = false;
    fileset_init(&files, location->root);
    if (!location->is_run)
        discover_units(&files, location->only, &found);
    vec_each (unit, &found) {
        bool whole = unit_is_complete(&files, &found, unit);
        complete &= whole;
        unsaved_dcp |= !whole && unit->kind == UNIT_DCP; /* however old, nothing in it can be read */
    }
    const struct listing *listing = location->only ? NULL : fileset_list(&files, "");
    if (listing && text_after(text_last(location->root, '/'), "checkpoint-") &&
        listing_find(listing, "training_args.bin"))
        complete &= listing_find(listing, "trainer_state.json") != NULL; /* the Trainer writes that last */
    bool in_progress = unsaved_dcp || (!complete && wall_clock_ns() - last_change(&files) < QUIET_NS);
    units_free(&found);
    fileset_free(&files);
    return in_progress;
}

static bool is_finished_step(const char *root, const char *name)
{
    struct location location;
    struct error ignored;
    char *path = xformat("%s/%s", root, name);
    bool finished = location_find(&location, path, &ignored) == 0 && !is_in_progress(&location);
    location_free(&location);
    free(path);
    return finished;
}

/* All the steps, or just the one that is wanted. */
static void list_finished(const char *root, const char *wanted, struct arena *arena, strings *names)
{
    struct fileset files;
    units found = {0};
    strings steps = {0};
    fileset_init(&files, root);
    discover_units(&files, NULL, &found);
    vec_each (name, &fileset_list(&files, "")->folders)
        if (**name != '.' && !is_part_folder(*name) && !name_is_temporary(*name))
            vec_push(&steps, *name);
    vec_each (unit, &found)
        if (unit->role == PART_MAIN)
            vec_push(&steps, step_name(&files, unit));
    strings_sort(&steps);
    vec_each (step, &steps)
        if ((!wanted || text_is(*step, wanted)) && (step == steps.at || !text_is(*step, step[-1])) &&
            is_finished_step(root, *step))
            vec_push(names, arena_strdup(arena, *step));
    vec_free(&steps);
    units_free(&found);
    fileset_free(&files);
}

void run_list(const char *root, struct arena *arena, strings *names)
{
    list_finished(root, NULL, arena, names);
}

bool run_has(const char *root, const char *name)
{
    struct stat status;
    char *path = xformat("%s/%s", root, name);
    bool is_folder = stat(path, &status) == 0 && S_ISDIR(status.st_mode);
    free(path);
    if (is_folder) /* spares `ls -l` a listing of the run for each of its steps */
        return *name != '.' && !is_part_folder(name) && !name_is_temporary(name) && is_finished_step(root, name);
    struct arena arena = {0};
    strings names = {0};
    list_finished(root, name, &arena, &names);
    bool found = names.count > 0;
    vec_free(&names);
    arena_free(&arena);
    return found;
}
