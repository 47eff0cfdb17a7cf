/* Says whether a path is one checkpoint, a run of them, or neither. */
#include <unistd.h>

#include "format/discover.h"
#include "format/format.h"
#include "format/run.h"
#include "format/table.h"
#include "store/disk.h"

/* Checkpoints are looked for this many folders below the one that the user gave. */
enum { DEEPEST_RUN = 3 };

static int locate(struct location *location, const char *path, int depth, struct error *err);

static bool holds_checkpoints(const char *root, const char *name, int depth, bool has_own_model)
{
    struct location location;
    struct error err;
    char *path = xformat("%s/%s", root, name);
    bool found = locate(&location, path, depth + 1, &err) == 0 || (!has_own_model && run_may_have_step(name, &err));
    location_free(&location);
    free(path);
    return found;
}

static void list_checkpoint_folders(struct fileset *files, const units *found, int depth, strings *names)
{
    strings folders = {0};
    bool has_own_model = units_count_role(found, PART_MAIN) > 0;
    discover_other_folders(files, found, &folders);
    vec_each (name, &folders)
        if (depth < DEEPEST_RUN && holds_checkpoints(files->root, *name, depth, has_own_model))
            vec_push(names, *name);
    vec_free(&folders);
}

/* Sets `*folder` to the sub-folder that a pointer file names, or to NULL. */
static int follow_pointers(struct fileset *files, const units *found, const char **folder, struct error *err)
{
    *folder = NULL;
    format_each (format) {
        if (*folder || !(*format)->follow_pointer)
            continue;
        if ((*format)->follow_pointer(files, folder, err) < 0)
            return -1;
        if (units_have_usual_model(found) && found->at[0].format == *format)
            *folder = NULL; /* The root is a checkpoint of that format itself. */
    }
    return 0;
}

/* Whether a pointer file should name the folder, so that it is still the checkpoint when that file is lost. */
static bool lacks_pointer(struct fileset *files, const char *folder)
{
    units found = {0};
    units_find(files, folder, &found);
    bool lacks = found.count && found.at[0].is_folder && found.at[0].format->follow_pointer;
    units_free(&found);
    return lacks;
}

static int refuse_folder(const char *path, struct error *err)
{
    error_set(err, ENOENT, "%s: is not a checkpoint. Looked for ", path);
    format_each (format)
        if ((*format)->looked_for)
            error_append(err, "%s, ", (*format)->looked_for);
    error_append(err, "and sub-folders that hold those");
    return -1;
}

static int classify_folder(struct location *location, struct fileset *files, const units *found, int depth,
                           struct error *err)
{
    const char *target;
    if (follow_pointers(files, found, &target, err) < 0)
        return -1;
    size_t models = units_count_role(found, PART_MAIN);
    bool is_one = target || units_have_usual_model(found);
    strings folders = {0};
    if (depth == 0 || !is_one)
        list_checkpoint_folders(files, found, depth, &folders);
    if (!target && models == 0 && folders.count == 1 && lacks_pointer(files, folders.at[0]))
        target = folders.at[0];
    location->is_run = !is_one && !target && (folders.count > 0 || models > 1);
    vec_each (name, &folders)
        if (!location->is_run && !text_is(*name, target))
            json_array_append_new(location->siblings, json_text(*name));
    vec_free(&folders);
    if (target) {
        free(location->root);
        location->root = path_resolve(fileset_join(files, files->root, target));
    } else if (!location->is_run && models + units_count_role(found, PART_OPTIMIZER) == 0) {
        return refuse_folder(files->root, err);
    }
    return 0;
}

static bool stands_for_folder(const char *name)
{
    format_each (format)
        if ((*format)->folder_files && text_matches_any(name, (*format)->folder_files))
            return true;
    return false;
}

static int locate(struct location *location, const char *path, int depth, struct error *err)
{
    struct stat status;
    int cause = stat(path, &status) < 0 ? errno : 0;
    const char *name = text_last(path, '/');
    bool is_folder = !cause && S_ISDIR(status.st_mode);
    /* Only the folder is resolved, since a linked file keeps its own name and neighbours. */
    char *folder = is_folder ? xstrdup(path) : path_parent(path);
    *location = (struct location){.root = path_resolve(folder),
                                  .only = is_folder || (!cause && stands_for_folder(name)) ? NULL : xstrdup(name),
                                  .siblings = json_array()};
    location->folder = xstrdup(location->root);
    free(folder);
    if (cause == ENOENT && (lstat(path, &status) == 0 || run_has_units(location->root, name)))
        return 0; /* It is a step of several files, or a dangling link of which the reader will say more. */
    if (cause)
        return fail(err, cause, "%s: %s", path, strerror(cause));
    if (!location->only && access(location->root, R_OK | X_OK) < 0)
        return fail_errno(err, "%s", path);

    struct fileset files;
    units found = {0};
    fileset_init(&files, location->root);
    if (!location->only)
        discover_folder(&files, &found);
    int rc = location->only ? units_find_named(&files, location->only, &found, err)
                            : classify_folder(location, &files, &found, depth, err);
    units_free(&found);
    fileset_free(&files);
    return rc;
}

int location_find(struct location *location, const char *path, struct error *err)
{
    if (locate(location, path, 0, err) < 0)
        return -1;
    format_each (format)
        if (!location->only && !location->is_run && (*format)->shares_parent)
            location->includes_parent |= (*format)->shares_parent(location->root);
    return 0;
}

const char *run_follow_latest(const char *path, struct arena *arena, struct error *err)
{
    struct fileset files;
    const char *step = NULL;
    int rc = 0;
    fileset_init(&files, path);
    format_each (format)
        if (rc == 0 && !step && (*format)->latest_step)
            rc = (*format)->latest_step(&files, &step, err);
    if (rc < 0 || step) {
        struct location location;
        if (location_find(&location, path, &(struct error){0}) == 0 && location.is_run)
            path = rc < 0 ? NULL : arena_format(arena, "%s/%s", location.root, step);
        location_free(&location);
    }
    fileset_free(&files);
    return path;
}

void location_init_files(const struct location *location, struct fileset *files)
{
    fileset_init(files, location->root);
    files->includes_parent = location->includes_parent;
}

void location_free(struct location *location)
{
    free(location->root);
    free(location->folder);
    free(location->only);
    json_decref(location->siblings);
    *location = (struct location){0};
}

char *location_path(const struct location *location)
{
    return location->only ? xformat("%s/%s", text_is(location->root, "/") ? "" : location->root, location->only)
                          : xstrdup(location->root);
}
