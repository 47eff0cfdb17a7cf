/* torch.save and safetensors files whose tensors are whole. There are three formats:
 *
 *   single_file     checkpoint.pt
 *   counted_files   model-00001-of-00003.safetensors, which are read through their index where there is one
 *   split_files     hf_model_0001_0.pt or model.part1.pt, whose names do not give their count */
#include "format/torch/files.h"

#include "base/checked.h"
#include "codec/safetensors.h"
#include "codec/sniff.h"
#include "codec/torch_tar.h"
#include "format/table.h"

/* Other programs use these suffixes too. */
static const char *const DOUBTFUL[] = {"*.bin", "*.tar", "*.th", "*.ckpt", "*.nemo", NULL};

/* The words that come before the number of a split file. torchtune's is followed by the epoch. */
static const char *const SPLIT_WORDS[] = {"part",   "part_",  "part-",  "part.",    "shard",
                                          "shard_", "shard-", "shard.", "hf_model_"};

int files_read(struct saved *saved, const struct unit *unit, struct error *err)
{
    struct loader loader = loader_begin(saved, unit);
    if (unit->numbering.before)
        loader_note_missing(&loader, unit->files.at[0].number > 0);
    vec_each (file, &unit->files)
        loader_add(&loader, file->name, 0);
    if (loader_read(&loader, err) < 0)
        return -1;
    loader_settle(&loader, 1);
    return 0;
}

struct numbering files_numbering(struct arena *arena, const char *name, struct name_number number)
{
    return (struct numbering){
        .before = arena_strndup(arena, name, number.start), .after = name + number.end, .digits = number.padding};
}

struct unit *files_add_single(struct scan *scan, const char *name)
{
    return scan_add_file(scan, name, arena_strndup(&scan->files->arena, name, filename_stem_length(name)));
}

static bool is_of_another_program(struct scan *scan, const char *name)
{
    if (!text_matches_any(name, DOUBTFUL) || filename_priority(name) != PRIORITY_UNUSUAL ||
        filename_role(name) != PART_MAIN)
        return false;
    struct file *file = scan_open(scan, name);
    struct error accident = {0};
    enum content content = sniff_content(window_whole(file));
    bool is_torch_name = text_has_suffix(name, ".ckpt") || text_has_suffix(name, ".pth.tar");
    bool unknown = content == CONTENT_OTHER;
    if (content == CONTENT_TAR && !is_torch_name) /* Any other tar may be data, or a copy of the folder. */
        unknown = !text_has_suffix(name, ".nemo") || torch_tar_needs_unpacking(window_whole(file));
    if (unknown && is_torch_name)
        sniff_explain(window_whole(file), &accident);
    file_free(file);
    return unknown && !accident.code;
}

static void find_single(struct scan *scan)
{
    scan_each (name, scan)
        if (filename_has_data_suffix(*name) && !is_of_another_program(scan, *name))
            files_add_single(scan, *name);
}

/* A file that the user names is the checkpoint, whatever it is called. */
static int find_named_single(struct scan *scan, const char *name, struct error *err)
{
    (void)err;
    struct unit *unit = files_add_single(scan, name);
    if (unit && unit->role == PART_SIDE)
        unit->role = PART_MAIN;
    return 0;
}

const struct format single_file_format = {
    .find = find_single,
    .is_complete = unit_is_whole,
    .read = files_read,
    .looked_for = "files ending in .safetensors, .pt, .pth, .ckpt, .nemo or .bin",
    .find_named = find_named_single,
};

static void find_counted(struct scan *scan)
{
    struct arena *arena = &scan->files->arena;
    scan_each (name, scan) {
        struct name_number number;
        if (!filename_has_data_suffix(*name) || !filename_number(*name, "-", "-of-", &number) ||
            is_of_another_program(scan, *name))
            continue;
        struct numbering numbering = files_numbering(arena, *name, number);
        numbering.expected = min_i64(max_i64(strtoll(numbering.after + strlen("-of-"), NULL, 10), 0), MAX_RANKS);
        scan_add_numbered(scan, (struct unit_file){.name = *name, .number = number.value},
                          filename_stem_without(arena, *name, number.start, SIZE_MAX), numbering);
    }
}

const struct format counted_files_format = {.find = find_counted, .is_complete = unit_is_whole, .read = files_read};

/* A file whose name would suit one of several split files. */
struct candidate {
    const char *name;
    struct name_number number;
    bool has_word; /* Otherwise only the padding of the number suggests a split. */
};

static bool is_candidate(const char *name, struct candidate *candidate)
{
    static const char *const separators[] = {"-", "_", "."};
    *candidate = (struct candidate){.name = name};
    if (!filename_has_data_suffix(name) || filename_role(name) == PART_SIDE)
        return false;
    for (size_t i = 0; i < COUNT_OF(SPLIT_WORDS); i++) {
        if (filename_number(name, SPLIT_WORDS[i], "", &candidate->number)) {
            candidate->has_word = true;
            return true;
        }
    }
    for (size_t i = 0; i < COUNT_OF(separators); i++)
        if (filename_number(name, separators[i], "", &candidate->number) && candidate->number.padding > 1)
            return true;
    return false;
}

/* Appends the file's top-level keys, with "?" for one that is not text, or for a file without keys. It appends none if
 * the file is damaged. */
static void read_keys(struct scan *scan, const char *name, strings *keys)
{
    struct arena *arena = &scan->files->arena;
    struct file *file = scan_open(scan, name);
    struct error ignored;
    if (sniff_content(window_whole(file)) == CONTENT_SAFETENSORS) {
        struct safetensors image;
        if (safetensors_open(&image, window_whole(file), &ignored) == 0)
            vec_each (key, &image.names)
                vec_push(keys, arena_strdup(arena, *key));
        safetensors_close(&image);
    } else {
        struct torchsave save;
        if (torchsave_open(&save, (struct packed){.window = window_whole(file)}, true, &ignored) == 0) {
            for (size_t i = 0; i == 0 || i < value_length(save.root); i++) {
                const char *key = value_string(value_key(save.root, i));
                vec_push(keys, key ? arena_strdup(arena, key) : "?");
            }
        }
        torchsave_close(&save);
    }
    file_free(file);
}

/* Names alone cannot tell the pieces of a model from the steps of a run, or from ranks. The keys can: only the pieces
 * have none in common. Returns the format of the files, or NULL if each is a checkpoint of its own. */
static const struct format *format_of_pair(struct scan *scan, const struct candidate *first,
                                           const struct candidate *second)
{
    strings ours = {0}, theirs = {0};
    struct map seen = {0};
    bool overlap = false;
    if (!first->has_word && first->number.value > 1)
        return NULL;
    read_keys(scan, first->name, &ours);
    read_keys(scan, second->name, &theirs);
    vec_each (key, &ours)
        map_put(&seen, *key, *key);
    vec_each (key, &theirs)
        overlap |= map_get(&seen, *key) != NULL;
    bool both_read = ours.count && theirs.count;
    vec_free(&ours);
    vec_free(&theirs);
    map_free(&seen);
    if (overlap)
        return first->has_word && first->number.value == 0 ? &rank_files_format : NULL;
    return both_read || first->has_word ? &split_files_format : NULL;
}

struct series {
    struct candidate first;
    size_t count;
    const struct format *format;
};

/* The series of the files whose names differ from the candidate's only in its number. */
static struct series *series_of(struct arena *arena, struct map *all, const struct candidate *candidate)
{
    const char *name = candidate->name;
    const char *key = arena_format(arena, "%.*s/%s", (int)candidate->number.start, name, name + candidate->number.end);
    struct series *series = map_get(all, key);
    if (!series) {
        series = arena_copy(arena, &(struct series){.first = *candidate}, sizeof *series);
        map_put(all, key, series);
    }
    return series;
}

static void find_split(struct scan *scan)
{
    struct arena *arena = &scan->files->arena;
    struct map all = {0};
    struct candidate candidate;
    scan_each (name, scan) {
        struct series *series = is_candidate(*name, &candidate) ? series_of(arena, &all, &candidate) : NULL;
        if (series && ++series->count == 2)
            series->format = format_of_pair(scan, &series->first, &candidate);
    }
    scan_each (name, scan) {
        const struct format *format =
            is_candidate(*name, &candidate) ? series_of(arena, &all, &candidate)->format : NULL;
        if (!format || is_of_another_program(scan, *name))
            continue;
        struct name_number number = candidate.number;
        struct unit *unit = scan_add_numbered(scan, (struct unit_file){.name = *name, .number = number.value},
                                              filename_stem_without(arena, *name, number.start, number.end),
                                              files_numbering(arena, *name, number));
        if (unit)
            unit->format = format;
    }
    map_free(&all);
}

const struct format split_files_format = {.find = find_split, .is_complete = unit_is_whole, .read = files_read};
