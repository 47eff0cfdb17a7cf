#include "format/huggingface/index.h"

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

static json_t *parse_file(struct file *file, struct error *err)
{
    struct buffer text = {0};
    json_t *value = window_read_text(window_whole(file), &text, err) < 0
                        ? NULL
                        : json_parse(buffer_text(&text), text.length, file->name, err);
    buffer_free(&text);
    if (!value && err->code != EFBIG)
        sniff_explain(window_whole(file), err);
    return value;
}

static bool is_weight_map(json_t *weight_map)
{
    const char *key;
    const json_t *name;
    json_object_foreach (weight_map, key, name)
        if (!json_is_string(name) || strlen(key) > MAX_KEY_BYTES)
            return false;
    return json_is_object(weight_map);
}

json_t *weight_map_open(struct saved *saved, const struct unit *unit)
{
    struct error err;
    struct file *file = fileset_add(saved->files, unit->folder, unit->files.at[0].name);
    json_t *index = parse_file(file, &err);
    if (is_weight_map(json_object_get(index, "weight_map")))
        return index;
    if (index)
        error_set_file(&err, EINVAL, file->name, "has no weight_map from keys to file names");
    saved_note_loss(saved, &err);
    json_decref(index);
    return NULL;
}

static void add_named_files(struct loader *loader, json_t *weight_map)
{
    strings names = {0};
    struct map seen = {0};
    const char *key;
    const json_t *name;
    json_object_foreach (weight_map, key, name) {
        if (!map_get(&seen, json_string_value(name)))
            vec_push(&names, json_string_value(name));
        map_put(&seen, json_string_value(name), name);
    }
    strings_sort(&names);
    vec_each (file, &names)
        loader_add(loader, *file, 0);
    vec_free(&names);
    map_free(&seen);
}

int weight_map_read(struct loader *loader, json_t *index, struct error *err)
{
    struct saved *saved = loader->saved;
    json_t *weight_map = json_object_get(index, "weight_map");
    add_named_files(loader, weight_map);
    if (loader_read(loader, err) < 0)
        return -1;
    const char *key;
    const json_t *name;
    json_object_foreach (weight_map, key, name) {
        struct file *file = fileset_add(saved->files, loader->unit->folder, json_string_value(name));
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
    json_t *index = weight_map_open(saved, unit);
    if (!index)
        return 0;
    struct loader loader = loader_begin(saved, unit);
    int rc = weight_map_read(&loader, index, err);
    loader_settle(&loader, 1);
    json_decref(index);
    return rc;
}

/* It has no is_complete, since the files that an index names are units too, and answer for themselves. */
const struct format indexed_files_format = {
    .find = find_indexes,
    .read = read_index,
    .looked_for = "an index.json",
    .find_named = find_named_index,
};
