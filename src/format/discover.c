#include "format/discover.h"

#include <unistd.h>

#include "base/checked.h"
#include "format/format.h"
#include "store/disk.h"

enum { DEEPEST_RUN = 3 };

static const char *const LATEST[] = {"latest", "latest_universal"};
static const char *const PART_FOLDERS[] = {"model", "modeling", "weights", "pytorch_model*", NULL};

static size_t count_role(const units *list, enum part_role role)
{
    size_t count = 0;
    vec_each (unit, list)
        count += unit->role == role;
    return count;
}

static bool has_usual_model(const units *list)
{
    vec_each (unit, list)
        if (unit->role == PART_MAIN && unit->priority != UNUSUAL)
            return true;
    return false;
}

static int compare_units(const void *left, const void *right)
{
    const struct unit *a = left, *b = right;
    int order = compare_i64(a->role, b->role);
    order = order ? order : compare_i64(a->priority, b->priority);
    return order ? order : text_compare_natural(a->label, b->label);
}

bool is_part_folder(const char *name)
{
    return role_of_name(name) == PART_OPTIMIZER || text_matches_any(name, PART_FOLDERS);
}

static void add_part_folders(struct fileset *files, units *found)
{
    static const char *const trained_by_diffusers[] = {"unet", "transformer", "controlnet", NULL};
    bool has_model = has_usual_model(found),
         lone_optimizer = count_role(found, PART_OPTIMIZER) && !count_role(found, PART_MAIN);
    vec_each (unit, found)
        if (unit->kind == UNIT_DCP || unit->kind == UNIT_DEEPSPEED)
            return;
    vec_each (name, &fileset_list(files, "")->folders) {
        bool of_optimizer = role_of_name(*name) == PART_OPTIMIZER;
        size_t first = found->count;
        if ((is_part_folder(*name) || (lone_optimizer && text_matches_any(*name, trained_by_diffusers))) &&
            !name_is_temporary(*name) && (of_optimizer || !has_model))
            units_find(files, *name, found);
        for (size_t i = first; i < found->count; i++) {
            struct unit *unit = &found->at[i];
            unit->role = of_optimizer && unit->role == PART_MAIN ? PART_OPTIMIZER : unit->role;
            unit->priority = (int)min_i64(unit->priority, priority_of_name(*name));
        }
    }
}

/* ColossalAI once put the files of all epochs side by side. */
const char *step_name(struct fileset *files, const struct unit *unit)
{
    const char *number = text_after(unit->label, "epoch_");
    size_t digits = number ? strspn(number, "0123456789") : 0;
    if (digits && (text_is(number + digits, "_model") || text_is(number + digits, "_optim")))
        return arena_strndup(&files->arena, unit->label, (size_t)(number - unit->label) + digits);
    return *unit->folder ? unit->folder : unit->pattern || !unit->files.count ? unit->label : unit->files.at[0].name;
}

/* model_3.pt goes with optimizer_3.pt. A bare model.pt that the user names is meant alone. */
static void add_own_optimizer(struct fileset *files, const char *name, units *found)
{
    static const char *const words[] = {"optimizer", "optim", "opt"};
    const char *word = strstr(name, "model");
    for (size_t i = 0; word && !text_after(name, "model.") && found->count == 1 && i < COUNT_OF(words); i++) {
        const char *other =
            listing_find(fileset_list(files, ""), arena_format(&files->arena, "%.*s%s%s", (int)(word - name), name,
                                                               words[i], word + strlen("model")));
        if (other && !strstr(name, "rank"))
            units_of_file(files, other, found);
    }
}

void discover_units(struct fileset *files, const char *only, units *found)
{
    struct stat status;
    if (only && lstat(fileset_join(files, files->root, only), &status) == 0) {
        units_of_file(files, only, found);
        add_own_optimizer(files, only, found);
        return;
    }
    units_find(files, "", found);
    if (!only)
        add_part_folders(files, found);
    size_t kept = 0;
    vec_each (unit, found) {
        if (!only || text_is(step_name(files, unit), only))
            found->at[kept++] = *unit;
        else
            vec_free(&unit->files);
    }
    found->count = kept;
    vec_sort(found, compare_units);
}

static int locate(struct location *location, const char *path, int depth, struct error *err);

static bool is_checkpoint_folder(const char *root, const char *name, int depth)
{
    if (depth == DEEPEST_RUN || *name == '.' || name_is_temporary(name))
        return false;
    struct location location;
    struct error ignored;
    char *path = xformat("%s/%s", root, name);
    bool found = locate(&location, path, depth + 1, &ignored) == 0;
    location_free(&location);
    free(path);
    return found;
}

static void list_steps(struct fileset *files, const units *found, int depth, strings *names)
{
    vec_each (name, &fileset_list(files, "")->folders)
        if (!is_part_folder(*name) && is_checkpoint_folder(files->root, *name, depth))
            vec_push(names, *name);
    for (size_t i = 0; found && i < found->count; i++)
        if (found->at[i].role == PART_MAIN)
            vec_push(names, step_name(files, &found->at[i]));
    strings_sort(names);
}

/* 1 if the folder has a `latest` that names a tag; the name goes into the fileset's arena. */
static int read_latest(struct fileset *files, const char **tag, struct error *err)
{
    const struct listing *listing = fileset_list(files, "");
    for (size_t i = 0; i < COUNT_OF(LATEST); i++) {
        const char *name = listing_find(listing, LATEST[i]);
        struct buffer text = {0};
        strings lines = {0};
        if (name && window_read_text(window_whole(fileset_add(files, "", name)), &text, err) == 0)
            text_lines(buffer_text(&text), &lines);
        *tag = lines.count ? arena_strdup(&files->arena, lines.at[0]) : NULL;
        vec_free(&lines);
        buffer_free(&text);
        if (*tag && !path_is_confined(*tag))
            return fail(err, EINVAL, "%s/%s: names '%s', which is outside the folder; give a tag folder itself",
                        files->root, name, *tag);
        if (*tag && deepspeed_is_tag(files, *tag))
            return 1;
        vec_each (folder, &listing->folders)
            if (*tag && deepspeed_is_tag(files, *folder))
                return fail(err, ENOENT,
                            "%s/%s: names the tag '%s', which is not there; give a tag folder itself, such as %s/%s",
                            files->root, name, *tag, files->root, *folder);
    }
    return 0;
}

static int refuse_folder(const char *path, struct error *err)
{
    return fail(err, ENOENT,
                "%s: is not a checkpoint. Looked for DCP's .metadata, DeepSpeed's latest and *_model_states.pt, an "
                "index.json, files ending in .safetensors, .pt, .pth, .ckpt or .bin, and sub-folders that hold those",
                path);
}

static int locate_in_folder(struct location *location, struct fileset *files, int depth, struct error *err)
{
    units found = {0};
    strings steps = {0};
    const char *tag = NULL;
    discover_units(files, NULL, &found);
    bool usual = has_usual_model(&found);
    size_t models = count_role(&found, PART_MAIN), optimizers = count_role(&found, PART_OPTIMIZER);
    int rc = read_latest(files, &tag, err);
    if (rc <= 0 || (usual && found.at[0].kind == UNIT_DEEPSPEED))
        tag = NULL;
    if (rc >= 0 && (depth == 0 || !(usual || tag)))
        list_steps(files, usual || tag ? NULL : &found, depth, &steps);
    if (!tag && models == 0 && steps.count == 1 && deepspeed_is_tag(files, steps.at[0]))
        tag = steps.at[0];
    location->is_run = !usual && !tag && (steps.count > 1 || steps.count > models);
    vec_each (step, &steps)
        if (!location->is_run && (usual || tag) && !text_is(*step, tag))
            json_array_append_new(location->siblings, json_text(*step));
    if (tag) {
        free(location->root);
        location->root = path_resolve(fileset_join(files, files->root, tag));
    }
    if (rc >= 0 && !tag && !location->is_run && models + optimizers == 0)
        rc = refuse_folder(files->root, err);
    units_free(&found);
    vec_free(&steps);
    return rc < 0 ? -1 : 0;
}

static int locate(struct location *location, const char *path, int depth, struct error *err)
{
    struct stat status;
    int cause = stat(path, &status) < 0 ? errno : 0;
    const char *name = text_last(path, '/');
    bool is_folder = !cause && S_ISDIR(status.st_mode);
    bool stands_for_folder = !cause && (text_is(name, ".metadata") || text_is(name, LATEST[0]));
    char *folder = is_folder ? xstrdup(path) : path_parent(path); /* a linked file keeps its own name and neighbours */
    *location = (struct location){path_resolve(folder), is_folder || stands_for_folder ? NULL : xstrdup(name), false,
                                  json_array()};
    free(folder);

    struct fileset files;
    units found = {0};
    int rc = 0;
    fileset_init(&files, location->root);
    if (location->only)
        discover_units(&files, location->only, &found);
    if (cause && (cause != ENOENT || !found.count))
        rc = fail(err, cause, "%s: %s", path, strerror(cause));
    else if (!cause && text_has_suffix(name, ".distcp"))
        rc = fail(err, EINVAL, "%s: is one rank's file of a DCP checkpoint; give its folder", path);
    else if (!location->only && access(location->root, R_OK | X_OK) < 0)
        rc = fail_errno(err, "%s", path);
    else if (!location->only)
        rc = locate_in_folder(location, &files, depth, err);
    units_free(&found);
    fileset_free(&files);
    return rc;
}

int location_find(struct location *location, const char *path, struct error *err)
{
    return locate(location, path, 0, err);
}

void location_free(struct location *location)
{
    free(location->root);
    free(location->only);
    json_decref(location->siblings);
    *location = (struct location){0};
}

char *location_path(const struct location *location)
{
    return location->only ? xformat("%s/%s", text_is(location->root, "/") ? "" : location->root, location->only)
                          : xstrdup(location->root);
}
