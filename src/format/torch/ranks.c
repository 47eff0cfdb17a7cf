/* A torch.save or safetensors file for each rank. The rank is in the file's name (model_world_size_4_rank_0.pt,
 * consolidated.00.pth), or in that of a folder that holds the file (mp_rank_00/model_optim_rng.pt). */
#include "base/checked.h"
#include "format/table.h"
#include "format/torch/files.h"

static const char MEGATRON_FOLDER[] = "mp_rank_";

static const struct {
    const char *before, *after;
    bool is_in_label; /* The text before the number is the name of the files, and not a word for "rank". */
} RANK_MARKS[] = {
    {.before = "rank_", .after = ""},
    {.before = "rank-", .after = ""},
    {.before = "rank", .after = ""},
    {.before = "consolidated.", .after = ".", .is_in_label = true},
};

/* Sets `*mark` to the offset from which the name only gives the rank. */
static bool find_rank(const char *name, struct name_number *number, size_t *mark)
{
    for (size_t i = 0; i < COUNT_OF(RANK_MARKS); i++) {
        if (filename_number(name, RANK_MARKS[i].before, RANK_MARKS[i].after, number)) {
            *mark = number->start - (RANK_MARKS[i].is_in_label ? 0 : strlen(RANK_MARKS[i].before));
            return true;
        }
    }
    return false;
}

static void find_rank_files(struct scan *scan)
{
    struct arena *arena = &scan->files->arena;
    scan_each (name, scan) {
        struct name_number rank;
        size_t mark;
        if (!filename_has_data_suffix(*name) || !find_rank(*name, &rank, &mark))
            continue;
        struct numbering numbering = files_numbering(arena, *name, rank);
        const char *world_size = text_after(strcasestr(*name, "world_size_"), "world_size_");
        numbering.expected = world_size ? min_i64(max_i64(strtoll(world_size, NULL, 10), 0), MAX_RANKS) : 0;
        scan_add_numbered(scan, (struct unit_file){.name = *name, .number = rank.value},
                          filename_stem_without(arena, *name, mark, rank.end), numbering);
    }
}

/* Whether the folder has only files that are each read by themselves, so that their names can be matched across ranks.
 */
static bool holds_single_files(struct fileset *files, const char *folder)
{
    units found = {0};
    units_find(files, folder, &found);
    bool single = found.count > 0;
    vec_each (unit, &found)
        single &= unit->files.count == 1 && !unit->is_index && !unit->numbering.expected;
    units_free(&found);
    return single;
}

/* Adds the files of the folders that start with `prefix` and a number. Under pipeline or expert parallelism more
 * numbers follow (mp_rank_01_002), and the folders are then counted in the order of their names. */
static void add_rank_folders(struct scan *scan, const char *prefix)
{
    struct fileset *files = scan->files;
    size_t first = scan->found->count;
    int position = 0;
    vec_each (folder, &scan->listing->folders) {
        struct name_number rank;
        size_t mark;
        if (!text_after(*folder, prefix) || name_is_temporary(*folder) || !find_rank(*folder, &rank, &mark))
            continue;
        const char *rest = *folder + rank.end;
        if (rest[strspn(rest, "_0123456789")])
            continue;
        vec_each (name, &fileset_list(files, *folder)->files) {
            struct name_number own;
            if (!filename_has_data_suffix(*name))
                continue;
            const char *stem = find_rank(*name, &own, &mark)
                                   ? filename_stem_without(&files->arena, *name, mark, own.end)
                                   : arena_strndup(&files->arena, *name, filename_stem_length(*name));
            const char *after = arena_format(&files->arena, "/%s%s", stem, *name + filename_stem_length(*name));
            scan_add_numbered(scan,
                              (struct unit_file){.name = fileset_join(files, *folder, *name),
                                                 .number = *rest ? position : rank.value},
                              stem, (struct numbering){.before = prefix, .after = after, .digits = rank.padding});
        }
        position++;
    }
    /* In Megatron-LM every rank has a part of the model, so a folder without it has lost it. */
    for (size_t i = first; text_is(prefix, MEGATRON_FOLDER) && i < scan->found->count; i++)
        if (scan->found->at[i].role == PART_MAIN)
            scan->found->at[i].numbering.expected = max_i64(position, unit_total(&scan->found->at[i], 0));
}

/* Folders such as rank8 and rank16 are more likely runs with adapters of those ranks. Folders therefore count as ranks
 * only if one is rank 0, or if they have Megatron-LM's name. */
static const char *find_folder_prefix(struct scan *scan)
{
    vec_each (folder, &scan->listing->folders) {
        struct name_number rank;
        size_t mark;
        if (find_rank(*folder, &rank, &mark) && (rank.value == 0 || text_after(*folder, MEGATRON_FOLDER)) &&
            holds_single_files(scan->files, *folder))
            return arena_strndup(&scan->files->arena, *folder, rank.start);
    }
    return NULL;
}

static void find_ranks(struct scan *scan)
{
    find_rank_files(scan);
    const char *prefix = *scan->listing->folder ? NULL : find_folder_prefix(scan);
    if (prefix)
        add_rank_folders(scan, prefix);
}

static int read_ranks(struct saved *saved, const struct unit *unit, struct error *err)
{
    struct loader loader = loader_begin(saved, unit);
    int64_t ranks = unit_total(unit, 0), expected = unit->numbering.expected;
    loader.part->from_ranks = true;
    /* A rank's folder may have side files that no other rank writes. */
    if (unit->role != PART_SIDE || !strchr(unit->files.at[0].name, '/'))
        loader_note_missing(&loader, 0);
    vec_each (file, &unit->files)
        if (!expected || file->number < expected)
            loader_add(&loader, file->name, file->number);
    if (loader_read(&loader, err) < 0)
        return -1;
    loader_settle(&loader, ranks);
    if (unit->role != PART_SIDE)
        saved->world_size = max_i64(saved->world_size, ranks);
    return 0;
}

const struct format rank_files_format = {.find = find_ranks, .is_complete = unit_is_whole, .read = read_ranks};
