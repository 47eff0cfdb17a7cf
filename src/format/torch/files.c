/* Units of torch.save and safetensors files: one alone, numbered ones with or without their index, one for each
 * rank. An index is {weight_map: {key: file}}; ColossalAI's for an optimizer has parameter ids as keys, and names a
 * file of groups in its metadata. */
#include "base/checked.h"
#include "codec/sniff.h"
#include "format/claims.h"
#include "format/safetensors_file.h"
#include "format/unfold.h"
#include "format/unit.h"

enum { LARGEST_SETTINGS = 16 << 20, MOST_NAMED_LOSSES = 100 };

struct gathering {
    struct saved *saved;
    struct part *part;
    struct item *target; /* where the top level of a torch.save goes */
    VEC(struct torch_file) pickles;
    bool placed, has_safetensors;
    int highest_read;
};

static void begin(struct gathering *gathering, struct saved *saved, const struct unit *unit)
{
    *gathering = (struct gathering){saved, saved_add_part(saved, unit->label, unit->role), .highest_read = -1};
    gathering->target = gathering->part->root;
}

static int add_file(struct gathering *gathering, struct file *file, int rank, struct error *err)
{
    bool named_so = text_has_suffix(file->name, ".safetensors"), usual = text_has_suffix(file->name, ".pt");
    enum content content =
        usual && rank > 0 ? CONTENT_ZIP : sniff_content(window_whole(file)); /* spare thousands of reads */
    if (content != CONTENT_SAFETENSORS && (!named_so || content != CONTENT_OTHER)) {
        vec_push(&gathering->pickles, torch_file_of(file, rank));
        return 0;
    }
    bool placed = false, was_incomplete = gathering->part->incomplete;
    gathering->part->incomplete = false;
    int rc = claim_safetensors(gathering->saved, gathering->part, file, rank, &placed, err);
    if (!gathering->part->incomplete)
        gathering->highest_read = (int)max_i64(gathering->highest_read, rank);
    gathering->part->incomplete |= was_incomplete;
    gathering->placed |= placed;
    gathering->has_safetensors = true;
    if (rc < 0 && err->code != PAST_LIMIT)
        saved_note_loss(gathering->saved, err);
    return rc < 0 && err->code == PAST_LIMIT ? -1 : 0;
}

static int use_pickle(void *context, size_t index, struct unfolder *unfolder, struct error *err)
{
    (void)index;
    struct gathering *gathering = context;
    struct value root = unfolder->save->root;
    bool merges = value_is_dict(root) && (gathering->pickles.count > 1 || gathering->target->parent);
    if (merges && gathering->part->role != PART_SIDE)
        return unfold_except(unfolder, root, NULL, gathering->target, err);
    return unfold(unfolder, root, gathering->target, err);
}

static int read_pickles(struct gathering *gathering, struct error *err)
{
    int rc = unfold_each(gathering->saved, gathering->pickles.at, gathering->pickles.count, use_pickle, gathering, err);
    vec_each (file, &gathering->pickles)
        gathering->part->incomplete |= file->lost && !file->used;
    vec_free(&gathering->pickles);
    gathering->part->ordered = !gathering->has_safetensors;
    if (gathering->part->role != PART_SIDE)
        gathering->saved->format = gathering->placed            ? "dcp-safetensors"
                                   : gathering->has_safetensors ? "safetensors"
                                                                : "torch";
    return rc;
}

/* Returns how many there should be. */
static int64_t note_missing_files(struct gathering *gathering, const struct unit *unit, int first)
{
    int64_t next = first, total = unit->expected, named = 0;
    vec_each (file, &unit->files)
        total = max_i64(total, file->number + 1 - first);
    for (size_t i = 0; unit->pattern && i <= unit->files.count; i++) {
        int64_t present = i < unit->files.count ? unit->files.at[i].number : total + first;
        for (; next < present && named++ < MOST_NAMED_LOSSES; next++) {
            struct error err;
            error_set_file(&err, EIO,
                           fileset_join(gathering->saved->files, unit->folder,
                                        unit_file_name(gathering->saved->files, unit, (int)next)),
                           "is missing; restore it from a copy");
            saved_note_loss(gathering->saved, &err);
            gathering->part->incomplete = true;
        }
        next = max_i64(next, present + 1);
    }
    return total;
}

int read_files(struct saved *saved, const struct unit *unit, struct error *err)
{
    struct gathering gathering;
    bool by_rank = unit->kind != UNIT_FILES;
    int first = unit->kind != UNIT_RANKS && unit->files.at[0].number > 0, rc = 0;
    begin(&gathering, saved, unit);
    gathering.part->from_ranks = by_rank;
    int64_t total = note_missing_files(&gathering, unit, first);
    vec_each (file, &unit->files) {
        if (by_rank && unit->expected && file->number - first >= unit->expected)
            continue;
        if (rc == 0)
            rc = add_file(&gathering, fileset_add(saved->files, unit->folder, file->name),
                          by_rank ? file->number - first : 0, err);
    }
    if (rc < 0)
        vec_free(&gathering.pickles);
    if (rc < 0 || read_pickles(&gathering, err) < 0)
        return -1;
    /* These files give no whole shape: it is what the shards add up to, which only the last rank's can show. */
    item_each (item, gathering.placed ? gathering.part->root : NULL)
        if (item->claims)
            claims_infer_whole(item, unit->kind == UNIT_DCP_SHARDS && gathering.highest_read == total - 1);
    claims_settle(saved, gathering.part, by_rank ? total : 1);
    if (by_rank && unit->role != PART_SIDE)
        saved->world_size = max_i64(saved->world_size, total);
    return 0;
}

static json_t *load_json(struct file *file, struct error *err)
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

static void check_against_index(struct gathering *gathering, const struct unit *unit, json_t *weight_map)
{
    struct saved *saved = gathering->saved;
    const char *key;
    const json_t *name;
    json_object_foreach (weight_map, key, name) {
        struct file *file = fileset_add(saved->files, unit->folder, json_string_value(name));
        struct item *item = saved_find(saved, gathering->target, key);
        if (!item) {
            saved_child(saved, gathering->target, key)->lost = true;
            problems_add(saved->problems, PROBLEM_DAMAGE, "%s: is lost with %s, where the index puts it", key,
                         file->name);
        } else if (!claims_prefer_file(item, file)) {
            problems_add_about(saved->problems, (struct problem){.severity = PROBLEM_DAMAGE, .file = file->name},
                               "does not hold %s, as its index says; files may be swapped", key);
        }
    }
}

static int read_indexed_files(struct gathering *gathering, const struct unit *unit, json_t *weight_map,
                              struct error *err)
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
    int rc = 0;
    vec_each (file, &names)
        if (rc == 0)
            rc = add_file(gathering, fileset_add(gathering->saved->files, unit->folder, *file), 0, err);
    vec_free(&names);
    map_free(&seen);
    if (rc < 0)
        vec_free(&gathering->pickles);
    return rc < 0 ? -1 : read_pickles(gathering, err);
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

static int read_groups(struct gathering *gathering, const struct unit *unit, const char *name, struct error *err)
{
    gathering->target = saved_child(gathering->saved, gathering->part->root, "param_groups");
    vec_push(&gathering->pickles, torch_file_of(fileset_add(gathering->saved->files, unit->folder, name), 0));
    return read_pickles(gathering, err);
}

int read_index(struct saved *saved, const struct unit *unit, struct error *err)
{
    struct file *file = fileset_add(saved->files, unit->folder, unit->files.at[0].name);
    json_t *index = load_json(file, err), *weight_map = json_object_get(index, "weight_map");
    if (!is_weight_map(weight_map)) { /* its files are then read as units of their own */
        if (index)
            error_set_file(err, EINVAL, file->name, "has no weight_map from keys to file names");
        saved_note_loss(saved, err);
        json_decref(index);
        return 0;
    }
    struct gathering gathering;
    const char *groups = json_get_text(json_object_get(index, "metadata"), "param_groups");
    begin(&gathering, saved, unit);
    if (groups) {
        gathering.part->role = PART_OPTIMIZER;
        gathering.target = saved_child(saved, gathering.part->root, "state");
    }
    int rc = read_indexed_files(&gathering, unit, weight_map, err);
    if (rc == 0)
        check_against_index(&gathering, unit, weight_map);
    if (rc == 0 && groups)
        rc = read_groups(&gathering, unit, groups, err);
    claims_settle(saved, gathering.part, 1);
    saved->by_colossalai |= groups != NULL;
    json_decref(index);
    return rc;
}

int read_unindexed(struct saved *saved, const struct unit *unit, struct error *err)
{
    static const char *const group_files[] = {"pytorch_optim_group*.bin", NULL};
    struct gathering gathering;
    int rc = 0;
    begin(&gathering, saved, unit);
    error_set(err, EIO,
              "%s-*: these shards have no index.json that can be read, and only that shows whether all are "
              "there; the save may not have finished. Restore the index from a copy",
              unit->label);
    saved_note_loss(saved, err);
    gathering.part->incomplete = saved->by_colossalai = true;
    if (unit->role == PART_OPTIMIZER)
        gathering.target = saved_child(saved, gathering.part->root, "state");
    vec_each (file, &unit->files)
        rc = rc < 0 ? rc : add_file(&gathering, fileset_add(saved->files, unit->folder, file->name), 0, err);
    if (rc < 0)
        vec_free(&gathering.pickles);
    rc = rc < 0 ? rc : read_pickles(&gathering, err);
    strings groups = {0};
    vec_each (name, &fileset_list(saved->files, unit->folder)->files)
        if (unit->role == PART_OPTIMIZER && text_matches_any(*name, group_files))
            vec_push(&groups, *name);
    if (rc == 0 && groups.count == 1)
        rc = read_groups(&gathering, unit, groups.at[0], err);
    vec_free(&groups);
    claims_settle(saved, gathering.part, 1);
    return rc;
}

int read_json(struct saved *saved, const struct unit *unit, struct error *err)
{
    struct file *file = fileset_add(saved->files, unit->folder, unit->files.at[0].name);
    struct buffer text = {0};
    struct value value = {0};
    if (file->stamp.size <= LARGEST_SETTINGS && window_read_text(window_whole(file), &text, err) == 0)
        value = value_parse_json(saved->values, buffer_text(&text), text.length, file->name, err);
    buffer_free(&text);
    if (value.ref) /* A file that cannot be shown is still in the folder. */
        saved_add_part(saved, unit->label, PART_SIDE)->root->value = value;
    return 0;
}
