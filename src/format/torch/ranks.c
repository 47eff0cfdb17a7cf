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

/* The sub-folders whose names are the same up to the rank. */
struct rank_folders {
    const char *prefix; /* All that comes before the number. */
    const char *step;   /* The prefix without its word for "rank". */
    int padding;
    bool has_more_numbers; /* Pipeline or expert ranks follow the first, as in mp_rank_01_002. */
    VEC(struct unit_file) folders;
};

typedef VEC(struct rank_folders *) folder_sets;

static void group_folders(struct scan *scan, folder_sets *sets)
{
    struct arena *arena = &scan->files->arena;
    struct map by_prefix = {0};
    vec_each (name, &scan->listing->folders) {
        struct name_number rank;
        size_t mark;
        if (name_is_temporary(*name) || !find_rank(*name, &rank, &mark))
            continue;
        const char *prefix = arena_strndup(arena, *name, rank.start), *rest = *name + rank.end;
        if (*rest && (!text_is(prefix, MEGATRON_FOLDER) || rest[strspn(rest, "_0123456789")]))
            continue;
        struct rank_folders *set = map_get(&by_prefix, prefix);
        if (!set) {
            set = arena_new(arena, struct rank_folders);
            *set = (struct rank_folders){
                .prefix = prefix, .step = filename_stem_without(arena, *name, mark, SIZE_MAX), .padding = rank.padding};
            map_put(&by_prefix, prefix, set);
            vec_push(sets, set);
        }
        set->has_more_numbers |= *rest != '\0';
        vec_push(&set->folders, (struct unit_file){.name = *name, .number = rank.value});
    }
    map_free(&by_prefix);
}

/* Folders such as rank8 and rank16 are more likely runs with adapters of those ranks. Folders therefore count as ranks
 * only if they have Megatron-LM's name, or if there are several, whose numbers start at 0 and have few gaps. */
static bool are_ranks(struct fileset *files, const struct rank_folders *set)
{
    const struct unit_file *folders = set->folders.at;
    int64_t count = (int64_t)set->folders.count;
    bool is_dense = count > 1 && folders[0].number == 0 && 2 * count > folders[count - 1].number + 1;
    if (!is_dense && !text_is(set->prefix, MEGATRON_FOLDER))
        return false;
    return holds_single_files(files, folders[0].name) || holds_single_files(files, folders[count - 1].name);
}

static void add_rank_folder(struct scan *scan, const struct rank_folders *set, const char *folder, int rank)
{
    struct arena *arena = &scan->files->arena;
    vec_each (name, &fileset_list(scan->files, folder)->files) {
        struct name_number own;
        size_t mark, length = filename_stem_length(*name);
        if (!filename_has_data_suffix(*name))
            continue;
        const char *stem = find_rank(*name, &own, &mark) ? filename_stem_without(arena, *name, mark, own.end)
                                                         : arena_strndup(arena, *name, length);
        struct numbering numbering = {
            .before = set->prefix, .after = arena_format(arena, "/%s%s", stem, *name + length), .digits = set->padding};
        scan_add_numbered(scan, (struct unit_file){.name = fileset_join(scan->files, folder, *name), .number = rank},
                          stem, numbering);
    }
}

static void add_rank_folders(struct scan *scan, const struct rank_folders *set, bool is_step)
{
    size_t first = scan->found->count;
    int ranks = 0;
    vec_each (folder, &set->folders) {
        int rank = set->has_more_numbers ? ranks : folder->number;
        add_rank_folder(scan, set, folder->name, rank);
        ranks = rank + 1;
    }
    for (size_t i = first; i < scan->found->count; i++) {
        struct unit *unit = &scan->found->at[i];
        /* In Megatron-LM every rank has a part of the model, so a folder without it has lost it. */
        if (unit->role == PART_MAIN && text_is(set->prefix, MEGATRON_FOLDER))
            unit->numbering.expected = ranks;
        if (is_step) {
            unit->step = set->step;
            unit->priority = PRIORITY_UNUSUAL;
        }
    }
}

static void find_ranks(struct scan *scan)
{
    folder_sets sets = {0};
    find_rank_files(scan);
    if (!*scan->listing->folder)
        group_folders(scan, &sets);
    vec_each (set, &sets) {
        /* With step1_rank0 and step2_rank0, the folder holds several saves. */
        if (are_ranks(scan->files, *set))
            add_rank_folders(scan, *set, sets.count > 1);
        vec_free(&(*set)->folders);
    }
    vec_free(&sets);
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
