/* The settings that transformers, PEFT and diffusers keep beside the tensors. Each is shown under extra/. */
#include "codec/pickle_json.h"
#include "codec/sniff.h"
#include "format/table.h"
#include "format/torch/files.h"
#include "store/disk.h"

enum { LARGEST_SHOWN = 16 << 20 };

static const char ARGUMENTS[] = "training_args.bin", STATE[] = "trainer_state.json";
/* A loader fails on any of these that is not JSON. */
static const char *const SETTINGS[] = {
    "config.json", "generation_config.json", "adapter_config.json", "model_index.json", STATE, NULL};
/* Many programs give this name to notes of their own, which need not be one JSON value. */
static const char NOTES[] = "metadata.json";

static void find_settings(struct scan *scan)
{
    scan_each (name, scan) {
        bool is_json = text_matches_any(*name, SETTINGS) || strcasecmp(*name, NOTES) == 0;
        if (is_json || strcasecmp(*name, ARGUMENTS) == 0)
            scan_add_file(scan, *name, arena_strndup(&scan->files->arena, *name, strcspn(*name, ".")))->role =
                PART_SIDE;
    }
}

/* In a checkpoint-N folder the Trainer writes its state after its arguments, and after all the tensors. */
static bool settings_are_complete(struct fileset *files, const struct unit *unit)
{
    if (!filename_has_data_suffix(unit->files.at[0].name))
        return true;
    char *folder = path_resolve(fileset_join(files, files->root, unit->folder));
    bool is_step = text_after(text_last(folder, '/'), "checkpoint-");
    free(folder);
    return unit_is_whole(files, unit) && (!is_step || listing_find(fileset_list(files, unit->folder), STATE));
}

static struct value parse_file(struct saved *saved, struct file *file, struct error *err)
{
    struct buffer text = {0};
    struct value value = {0};
    if (window_read_text(window_whole(file), &text, err) == 0)
        value = value_parse_json(saved->values, buffer_text(&text), text.length, file->name, err);
    buffer_free(&text);
    if (!value.ref)
        sniff_explain(window_whole(file), err);
    return value;
}

static int read_settings(struct saved *saved, const struct unit *unit, struct error *err)
{
    const char *name = unit->files.at[0].name;
    if (filename_has_data_suffix(name))
        return files_read(saved, unit, err);
    struct file *file = fileset_add(saved->files, unit->folder, name);
    if (file->stamp.size > LARGEST_SHOWN)
        return 0;
    struct value value = parse_file(saved, file, err);
    if (value.ref)
        saved_add_part(saved, unit->label, PART_SIDE)->root->value = value;
    else if (err->code != PAST_LIMIT && text_matches_any(name, SETTINGS))
        problems_add_error(saved->problems, PROBLEM_DAMAGE, err);
    return 0;
}

const struct format trainer_format = {
    .find = find_settings,
    .is_complete = settings_are_complete,
    .read = read_settings,
};
