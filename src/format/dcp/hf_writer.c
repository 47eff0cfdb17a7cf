/* DCP's HuggingFaceStorageWriter with save_distributed: shard-<rank + 1>-model-<i>-of-<n>.safetensors. Each file
 * records the offsets of its shards. Nothing records a whole shape, the number of ranks, or the list of keys, and a
 * rank that has nothing to write makes no file. */
#include "base/checked.h"
#include "format/claims.h"
#include "format/table.h"
#include "format/torch/files.h"

static bool find_rank(const char *name, struct name_number *number)
{
    return filename_has_data_suffix(name) && filename_number(name, "shard-", "-model-", number);
}

static void find_shards(struct scan *scan)
{
    struct arena *arena = &scan->files->arena;
    scan_each (name, scan) {
        struct name_number number;
        if (!find_rank(*name, &number))
            continue;
        struct numbering numbering = files_numbering(arena, *name, number);
        numbering.after = "-model-*.safetensors"; /* All the files are one unit, whatever their second number. */
        scan_add_numbered(scan, (struct unit_file){.name = *name, .number = number.value},
                          filename_stem_without(arena, *name, number.start, SIZE_MAX), numbering);
    }
}

static int find_named_shard(struct scan *scan, const char *name, struct error *err)
{
    (void)err;
    struct name_number number;
    if (find_rank(name, &number))
        files_add_single(scan, name);
    return 0;
}

/* The pieces are in the order of their boxes, so replicas are neighbours. */
static bool is_covered(const struct tensor *tensor)
{
    size_t bytes = (size_t)tensor->shape.ndim * sizeof(int64_t);
    int64_t left = shape_count(&tensor->shape);
    vec_each (piece, &tensor->pieces)
        if (left > 0 && (piece == tensor->pieces.at || memcmp(piece->start, piece[-1].start, bytes) != 0 ||
                         memcmp(piece->size, piece[-1].size, bytes) != 0))
            left -= volume(piece->size, tensor->shape.ndim);
    return left <= 0;
}

/* A rank without a file was idle if no tensor lacks a shard. Otherwise its file is lost. */
static void note_absent_ranks(struct loader *loader, int first)
{
    bool covered = true;
    item_each (item, loader->part->root)
        covered &= !item->lost && (!item->tensor || is_covered(item->tensor));
    if (!covered) {
        loader_note_missing(loader, first);
        return;
    }
    strings paths = {0};
    unit_missing_files(loader->saved->files, loader->unit, first, &paths);
    if (paths.count)
        problems_add_about(loader->saved->problems, (struct problem){.severity = PROBLEM_NOTE, .file = paths.at[0]},
                           "is absent, as it is when a rank has nothing to write, and no tensor lacks a shard. If it "
                           "was deleted instead, any tensor that only it held is not shown");
    vec_free(&paths);
}

static int read_shards(struct saved *saved, const struct unit *unit, struct error *err)
{
    struct loader loader = loader_begin(saved, unit);
    int first = unit->files.at[0].number > 0;
    int64_t ranks = unit_total(unit, first);
    loader.part->from_ranks = true;
    vec_each (file, &unit->files)
        loader_add(&loader, file->name, file->number - first);
    if (loader_read(&loader, err) < 0)
        return -1;
    /* A whole shape is what the shards add up to, which cannot be known without the last rank's. */
    bool is_certain = unit->numbering.before && loader.last_rank_read == ranks - 1;
    item_each (item, loader.has_offsets ? loader.part->root : NULL)
        if (item->claims)
            claims_infer_whole(item, is_certain);
    claims_settle(saved, loader.part, ranks);
    if (unit->numbering.before) {
        note_absent_ranks(&loader, first);
        saved->world_size = max_i64(saved->world_size, ranks);
    }
    return 0;
}

const struct format dcp_hf_writer_format = {
    .find = find_shards,
    .is_complete = unit_is_whole,
    .read = read_shards,
    .find_named = find_named_shard,
};
