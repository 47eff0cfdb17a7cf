#include "format/huggingface/index.h"

#include "codec/pickle_json.h"
#include "codec/sniff.h"
#include "format/claims.h"
#include "format/table.h"

bool weight_map_is_named(const char *name)
{
    static const char *const names[] = {"*.index.json", "*.index.*.json", NULL};
    return text_matches_any(name, names);
}

void weight_map_add(struct scan *scan, const char *name)
{
    struct unit *unit = scan_add_file(scan, name, arena_strndup(&scan->files->arena, name, strcspn(name, ".")));
    if (unit)
        unit->is_index = true;
}

static struct pickle *parse_file(struct file *file, struct error *err)
{
    struct buffer text = {0};
    struct pickle *value = window_read_text(window_whole(file), &text, err) < 0
                               ? NULL
                               : pickle_from_json(buffer_text(&text), text.length, file->name, err);
    buffer_free(&text);
    if (!value && err->code != EFBIG)
        sniff_explain(window_whole(file), err);
    return value;
}

static struct value weight_map_of(const struct pickle *index)
{
    return value_get(pickle_root(index), "weight_map");
}

static bool is_weight_map(struct value weight_map)
{
    for (size_t i = 0; i < value_length(weight_map); i++) {
        const char *key = value_string(value_key(weight_map, i));
        if (!key || strlen(key) > MAX_KEY_BYTES || !value_string(value_at(weight_map, i)))
            return false;
    }
    return value_is_dict(weight_map);
}

struct pickle *weight_map_open(struct saved *saved, const struct unit *unit)
{
    struct error err;
    struct file *file = fileset_add(saved->files, unit->folder, unit->files.at[0].name);
    struct pickle *index = parse_file(file, &err);
    if (is_weight_map(weight_map_of(index)))
        return index;
    if (index)
        error_set_file(&err, EINVAL, file->name, "has no weight_map from keys to file names");
    saved_note_loss(saved, &err);
    pickle_free(index);
    return NULL;
}

static void add_named_files(struct loader *loader, struct value weight_map)
{
    strings names = {0};
    struct map seen = {0};
    for (size_t i = 0; i < value_length(weight_map); i++) {
        const char *name = value_string(value_at(weight_map, i));
        if (!map_get(&seen, name))
            vec_push(&names, name);
        map_put(&seen, name, name);
    }
    strings_sort(&names);
    vec_each (file, &names)
        loader_add(loader, *file, 0);
    vec_free(&names);
    map_free(&seen);
}

int weight_map_read(struct loader *loader, const struct pickle *index, struct error *err)
{
    struct saved *saved = loader->saved;
    struct value weight_map = weight_map_of(index);
    add_named_files(loader, weight_map);
    if (loader_read(loader, err) < 0)
        return -1;
    for (size_t i = 0; i < value_length(weight_map); i++) {
        const char *key = value_string(value_key(weight_map, i)), *name = value_string(value_at(weight_map, i));
        struct file *file = fileset_add(saved->files, loader->unit->folder, name);
        struct item *item = saved_find(saved, loader->target, key);
        if (!item) {
            saved_child(saved, loader->target, key)->lost = true;
            problems_add(saved->problems, PROBLEM_DAMAGE, "%s: is lost with %s, where the index puts it", key,
                         file->name);
        } else if (!claims_prefer_file(item, file)) {
            problems_add_about(saved->problems, (struct problem){.severity = PROBLEM_DAMAGE, .file = file->name},
                               "does not hold %s, as its index says; files may be swapped", key);
        }
    }
    return 0;
}

static void find_indexes(struct scan *scan)
{
    scan_each (name, scan)
        if (weight_map_is_named(*name))
            weight_map_add(scan, *name);
}

static int find_named_index(struct scan *scan, const char *name, struct error *err)
{
    (void)name, (void)err;
    find_indexes(scan);
    return 0;
}

static int read_index(struct saved *saved, const struct unit *unit, struct error *err)
{
    struct pickle *index = weight_map_open(saved, unit);
    if (!index)
        return 0;
    struct loader loader = loader_begin(saved, unit);
    int rc = weight_map_read(&loader, index, err);
    loader_settle(&loader, 1);
    pickle_free(index);
    return rc;
}

/* It has no is_complete, since the files that an index names are units too, and answer for themselves. */
const struct format indexed_files_format = {
    .find = find_indexes,
    .read = read_index,
    .looked_for = "an index.json",
    .find_named = find_named_index,
};
