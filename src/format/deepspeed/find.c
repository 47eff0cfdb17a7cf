/* How DeepSpeed's checkpoints are found. A save folder has a folder for each tag, and `latest` names one of them. */
#include <unistd.h>

#include "base/checked.h"
#include "format/deepspeed/deepspeed.h"
#include "format/table.h"
#include "format/torch/files.h"
#include "store/disk.h"

static const char *const POINTERS[] = {"latest", "latest_universal", NULL};
/* One of these beside `latest` shows that the Trainer or Accelerate has made the save. */
static const char *const TRAINER_FILES[] = {"trainer_state.json", "training_args.bin", "scheduler.pt",
                                            "rng_state.pth",      "rng_state_0.pth",   "random_states_0.pkl"};
static const char *const RANK_FILES[] = {"*_model_states.pt", "*_optim_states.pt", NULL};

static void find_tag(struct scan *scan)
{
    if (!deepspeed_is_tag(scan->files, scan->listing->folder))
        return;
    scan_add_folder(scan);
    scan_each (name, scan)
        scan_take(scan, *name);
}

static int find_named_rank(struct scan *scan, const char *name, struct error *err)
{
    (void)err;
    if (text_matches_any(name, RANK_FILES))
        files_add_single(scan, name);
    return 0;
}

/* Returns the first line of a pointer file in the root, or NULL. */
static const char *read_pointer(struct fileset *files, const char *name)
{
    struct buffer text = {0};
    strings lines = {0};
    struct error ignored;
    if (window_read_text(window_whole(fileset_add(files, "", name)), &text, &ignored) == 0)
        text_lines(buffer_text(&text), &lines);
    const char *tag = lines.count ? arena_strdup(&files->arena, lines.at[0]) : NULL;
    vec_free(&lines);
    buffer_free(&text);
    return tag;
}

static int follow_latest(struct fileset *files, const char **folder, struct error *err)
{
    const struct listing *listing = fileset_list(files, "");
    for (const char *const *pointer = POINTERS; *pointer; pointer++) {
        const char *name = listing_find(listing, *pointer), *tag = name ? read_pointer(files, name) : NULL;
        if (!tag)
            continue;
        if (!path_is_confined(tag))
            return fail(err, EINVAL, "%s/%s: names '%s', which is outside the folder; give a tag folder itself",
                        files->root, name, tag);
        if (listing_check(fileset_list(files, tag), err) < 0)
            return fail(err, err->code, "%s/%s", files->root, arena_strdup(&files->arena, err->text));
        if (deepspeed_is_tag(files, tag)) {
            *folder = tag;
            return 0;
        }
        vec_each (other, &listing->folders)
            if (deepspeed_is_tag(files, *other))
                return fail(err, ENOENT,
                            "%s/%s: names the tag '%s', which is not there; give a tag folder itself, such as %s/%s",
                            files->root, name, tag, files->root, *other);
    }
    return 0;
}

static bool has_trainer_file(struct fileset *files)
{
    struct stat status;
    for (size_t i = 0; i < COUNT_OF(TRAINER_FILES); i++)
        if (lstat(fileset_join(files, files->root, TRAINER_FILES[i]), &status) == 0)
            return true;
    return false;
}

/* A trainer's files are those of the save that `latest` names. The names of the folders show the same while the save
 * is still being written, or if `latest` is lost. */
static bool is_trainers_tag(struct fileset *parent, const char *tag)
{
    int64_t step, tag_step;
    if (text_scan(text_last(parent->root, '/'), "checkpoint-#", &step) && text_scan(tag, "global_step#", &tag_step) &&
        step == tag_step)
        return true;
    if (!has_trainer_file(parent))
        return false;
    for (const char *const *pointer = POINTERS; *pointer; pointer++)
        if (text_is(read_pointer(parent, *pointer), tag))
            return true;
    return false;
}

static bool shares_parent(const char *root)
{
    struct fileset parent;
    char *path = path_parent(root);
    const char *tag = text_last(root, '/');
    fileset_init(&parent, path);
    bool shares = is_trainers_tag(&parent, tag) && deepspeed_is_tag(&parent, tag) && access(path, R_OK) == 0;
    fileset_free(&parent);
    free(path);
    return shares;
}

static bool is_complete(struct fileset *files, const struct unit *unit)
{
    return deepspeed_is_complete(files, unit->folder);
}

static int read_unit(struct saved *saved, const struct unit *unit, struct error *err)
{
    if (unit->is_folder)
        return read_deepspeed(saved, unit, err);
    problems_add_about(saved->problems, (struct problem){.severity = PROBLEM_NOTE, .file = unit->files.at[0].name},
                       "is one rank's file of a DeepSpeed checkpoint; give its folder to see whole tensors");
    return files_read(saved, unit, err);
}

const struct format deepspeed_format = {
    .find = find_tag,
    .is_complete = is_complete,
    .read = read_unit,
    .looked_for = "DeepSpeed's latest and *_model_states.pt",
    .find_named = find_named_rank,
    .folder_files = POINTERS,
    .follow_pointer = follow_latest,
    .shares_parent = shares_parent,
};
