/* ColossalAI. Its Booster gathers whole tensors, and spreads them over numbered files whose count only an index gives:
 *
 *   pytorch_model.bin.index.json   pytorch_model-00001.bin, ...   {fqn: tensor}
 *   pytorch_optim.bin.index.json   pytorch_optim-00001.bin, ...   {id: {state: tensor}}
 *                                  pytorch_optim_group.bin        the groups; the index names it as param_groups
 *
 * The model's index is an ordinary one. In 2022 it wrote epoch_N_model.pth and epoch_N_optim[_rank_R].pth instead, with
 * all epochs in one folder. */
#include "format/colossalai/colossalai.h"

#include "base/checked.h"
#include "format/huggingface/index.h"
#include "format/table.h"
#include "format/torch/files.h"

#define FIVE_DIGITS "-[0-9][0-9][0-9][0-9][0-9]"

static const char *const SHARDS[] = {"pytorch_*" FIVE_DIGITS ".bin", "*-stage" FIVE_DIGITS "-shard" FIVE_DIGITS ".*",
                                     NULL};
/* model-00100.safetensors could as well be a step of a run, so these count only beside a first of their kind. */
static const char *const LIKELY_SHARDS[] = {"model" FIVE_DIGITS ".safetensors", "model.*" FIVE_DIGITS ".safetensors",
                                            "optimizer*" FIVE_DIGITS ".safetensors", NULL};
static const char FIRST_SHARD[] = "pytorch_optim-00001.bin";
static const char *const GROUP_FILES[] = {"pytorch_optim_group*.bin", NULL};

/* An index that has been renamed is known by its metadata, which comes first. */
static bool is_optimizer_index(struct scan *scan, const char *name)
{
    if (!weight_map_is_named(name))
        return false;
    if (strcasestr(name, "optim"))
        return true;
    char head[512] = "";
    struct error ignored;
    struct file *file = scan_open(scan, name);
    struct window window = window_whole(file);
    bool has_groups = window_read(window, 0, head, min_u64(window.length, sizeof head - 1), &ignored) == 0 &&
                      strstr(head, "\"param_groups\"");
    file_free(file);
    return has_groups;
}

static void add_if_shard(struct scan *scan, const char *name)
{
    struct arena *arena = &scan->files->arena;
    bool is_certain = text_matches_any(name, SHARDS);
    if (!filename_has_data_suffix(name) || !(is_certain || text_matches_any(name, LIKELY_SHARDS)))
        return;
    const char *dash = strrchr(name, '-'), *stage = strstr(name, "-stage-");
    const char *stem = arena_strndup(arena, name, (size_t)((stage ? stage : dash) - name));
    const char *suffix = name + filename_stem_length(name);
    if (!is_certain && !scan_find(scan, arena_format(arena, "%s-00001%s", stem, suffix)))
        return;
    struct unit *unit = scan_add_numbered(scan, (struct unit_file){.name = name}, stem,
                                          (struct numbering){.before = stem, .after = suffix});
    if (unit)
        unit->priority = filename_priority("pytorch_model-00001.bin");
}

/* The length of "epoch_N" in epoch_N_model or epoch_N_optim, or 0 for any other stem. */
static size_t epoch_length(const char *stem)
{
    int64_t epoch;
    bool matches = text_scan(stem, "epoch_#_model", &epoch) || text_scan(stem, "epoch_#_optim", &epoch);
    return matches ? (size_t)(strrchr(stem, '_') - stem) : 0;
}

/* The files of an epoch are ordinary ones, which only need to be brought together as a step. */
static void find_epochs(struct scan *scan)
{
    struct arena *arena = &scan->files->arena;
    scan_each (name, scan) {
        bool is_epoch = text_after(*name, "epoch_") && filename_has_data_suffix(*name) &&
                        epoch_length(arena_strndup(arena, *name, filename_stem_length(*name)));
        struct unit *unit = is_epoch ? files_add_single(scan, *name) : NULL;
        if (unit)
            unit->format = &single_file_format;
    }
    for (size_t i = scan->first; i < scan->found->count; i++) {
        struct unit *unit = &scan->found->at[i];
        if (epoch_length(unit->label))
            unit->step = arena_strndup(arena, unit->label, epoch_length(unit->label));
    }
}

static void find_units(struct scan *scan)
{
    scan_each (name, scan) {
        if (is_optimizer_index(scan, *name))
            weight_map_add(scan, *name);
        else
            add_if_shard(scan, *name);
    }
    find_epochs(scan);
}

static int find_named_index(struct scan *scan, const char *name, struct error *err)
{
    (void)err;
    if (is_optimizer_index(scan, name))
        weight_map_add(scan, name);
    return 0;
}

/* The index is written after its shards. */
static bool is_complete(struct fileset *files, const struct unit *unit)
{
    if (unit->is_index)
        return true;
    enum part_role role = filename_role(unit->files.at[0].name);
    vec_each (name, &fileset_list(files, unit->folder)->files)
        if (weight_map_is_named(*name) && filename_role(*name) == role)
            return unit_is_whole(files, unit);
    return false;
}

static int read_groups(struct loader *loader, const char *name, struct error *err)
{
    loader->target = saved_child(loader->saved, loader->part->root, "param_groups");
    loader_add(loader, name, 0);
    return loader_read(loader, err);
}

static int read_indexed(struct saved *saved, const struct unit *unit, struct error *err)
{
    struct pickle *index = weight_map_open(saved, unit);
    if (!index)
        return 0;
    struct loader loader = loader_begin(saved, unit);
    const char *groups = value_string(value_get(value_get(pickle_root(index), "metadata"), "param_groups"));
    if (groups) {
        saved->writer = COLOSSALAI;
        loader.part->role = PART_OPTIMIZER;
        loader.target = saved_child(saved, loader.part->root, "state");
    }
    /* Before its first step an optimizer is saved as one empty shard, which the index has no id to name for. */
    if (groups && !value_length(value_get(pickle_root(index), "weight_map")) &&
        listing_find(fileset_list(saved->files, unit->folder), FIRST_SHARD))
        loader_add(&loader, FIRST_SHARD, 0);
    int rc = weight_map_read(&loader, index, err);
    if (rc == 0 && groups)
        rc = read_groups(&loader, groups, err);
    loader_settle(&loader, 1);
    pickle_free(index);
    return rc;
}

/* Returns NULL unless the folder has exactly one. */
static const char *find_group_file(const struct listing *listing)
{
    const char *found = NULL;
    vec_each (name, &listing->files) {
        if (!text_matches_any(*name, GROUP_FILES))
            continue;
        if (found)
            return NULL;
        found = *name;
    }
    return found;
}

static int read_unindexed(struct saved *saved, const struct unit *unit, struct error *err)
{
    struct loader loader = loader_begin(saved, unit);
    error_set_file(err, EIO, arena_format(&saved->arena, "%s-*", unit->label),
                   "these shards have no index.json that can be read, and only that shows whether all are there; the "
                   "save may not have finished. Restore the index from a copy");
    saved_note_loss(saved, err);
    saved->writer = COLOSSALAI;
    loader.part->incomplete = true;
    const char *groups = NULL;
    if (unit->role == PART_OPTIMIZER) {
        loader.target = saved_child(saved, loader.part->root, "state");
        groups = find_group_file(fileset_list(saved->files, unit->folder));
    }
    vec_each (file, &unit->files)
        loader_add(&loader, file->name, 0);
    if (loader_read(&loader, err) < 0 || (groups && read_groups(&loader, groups, err) < 0))
        return -1;
    loader_settle(&loader, 1);
    return 0;
}

static int read_unit(struct saved *saved, const struct unit *unit, struct error *err)
{
    return unit->is_index ? read_indexed(saved, unit, err) : read_unindexed(saved, unit, err);
}

const struct format colossalai_format = {
    .find = find_units,
    .is_complete = is_complete,
    .read = read_unit,
    .find_named = find_named_index,
    .place_tensor = colo_tensor_place,
};
