/* Reads what a checkpoint's sub-folders hold, and the tree that each `_METADATA` describes. */
#include "format/orbax/orbax.h"

#include "codec/pickle_json.h"
#include "codec/sniff.h"

enum { LARGEST_SHOWN = 16 << 20 };

/* These leaves have no data: they are optax's empty states, and masked parameters. */
static const char *const EMPTY_TYPES[] = {"None", "Dict", "List", "Tuple", "NamedTuple", NULL};
/* What Orbax's JSON handler, its manager and Grain's iterators write. */
static const char *const JSON_FILES[] = {"metadata", "metrics", "*.json", NULL};

struct pickle *orbax_parse_json(struct file *file, struct error *err)
{
    struct buffer text = {0};
    struct pickle *json = NULL;
    if (window_read_text(window_whole(file), &text, err) == 0 &&
        !(json = pickle_from_json(buffer_text(&text), text.length, file->name, err)))
        sniff_explain(window_whole(file), err);
    buffer_free(&text);
    return json;
}

static void show_value(struct saved *saved, struct item *parent, const char *name, struct value value)
{
    if (value_is_set(value) && !(value_is_dict(value) && !value_length(value)) && !saved_find(saved, parent, name))
        saved_child(saved, parent, name)->value = value_copy(saved->values, value);
}

struct tree_reading {
    struct pytree *pytree;
    const char *file;
    struct map by_name; /* the leaves, by the names of their arrays */
    VEC(struct item *) aggregated;
    struct pickle *strings;
    struct map strings_by_name;
};

/* Finds or makes the item that a leaf's keys lead to, and joins them into the name of its array. */
static struct item *follow_keys(struct tree_reading *reading, struct value keys, struct buffer *name, struct error *err)
{
    struct saved *saved = reading->pytree->saved;
    struct item *item = reading->pytree->root;
    if (value_length(keys) >= MAX_NESTING) {
        error_set_file(err, PAST_LIMIT, reading->file, "the tree is nested past the limit of %d levels", MAX_NESTING);
        return NULL;
    }
    for (size_t i = 0; i < value_length(keys) && !item->key; i++) {
        buffer_fill(name, '.', i > 0);
        size_t start = name->length;
        value_key_text(name, value_get(value_at(keys, i), "key"));
        if (name->length > MAX_KEY_BYTES) {
            error_set_file(err, PAST_LIMIT, reading->file, "a key is past the limit of %d bytes", MAX_KEY_BYTES);
            return NULL;
        }
        item = saved_child(saved, item, buffer_text(name) + start);
    }
    if (item->key || item->first || !value_length(keys)) {
        error_set_file(err, EIO, reading->file, "is damaged: the leaf '%s' is malformed, or described twice",
                       buffer_text(name));
        return NULL;
    }
    item->key = fileset_join(saved->files, reading->pytree->folder, buffer_text(name));
    return saved_check_size(saved, 0, reading->file, err) < 0 ? NULL : item;
}

static void read_string(struct tree_reading *reading, const char *name, struct item *item)
{
    struct saved *saved = reading->pytree->saved;
    struct file *file = fileset_add(saved->files, reading->pytree->folder, ORBAX_STRINGS);
    struct error err;
    if (!reading->strings) {
        if (!(reading->strings = orbax_parse_json(file, &err))) {
            saved_note_loss(saved, &err);
            reading->strings = pickle_new();
        }
        struct value all = pickle_root(reading->strings);
        for (size_t i = 0; i < value_length(all); i++) {
            struct value text = value_copy(saved->values, value_at(all, i));
            if (value_string(value_key(all, i)))
                map_put(&reading->strings_by_name, value_string(value_key(all, i)),
                        arena_copy(&saved->arena, &text, sizeof text));
        }
    }
    const struct value *text = map_get(&reading->strings_by_name, name);
    if (text)
        item->value = *text;
    else if (reading->strings_by_name.count)
        problems_add_about(saved->problems, (struct problem){.severity = PROBLEM_DAMAGE, .file = file->name},
                           "lacks the string '%s'", name);
}

/* Orbax does not notice that {"a.b": x} and {"a": {"b": y}} go to the same array, which then holds either or a mixture.
 */
static bool collides(struct tree_reading *reading, const char *name, struct item *item)
{
    struct item *other = map_get(&reading->by_name, name);
    struct error err;
    if (!other) {
        map_put(&reading->by_name, name, item);
        return false;
    }
    error_set_file(&err, EIO, reading->file, "two leaves were saved over each other as '%s', so neither is used", name);
    saved_note_loss(reading->pytree->saved, &err);
    other->tensor = NULL;
    other->lost = item->lost = true;
    return true;
}

static int read_leaf(struct tree_reading *reading, struct value leaf, struct error *err)
{
    struct buffer joined = {0};
    struct item *item = follow_keys(reading, value_get(leaf, "key_metadata"), &joined, err);
    buffer_free(&joined);
    if (!item)
        return -1;
    struct value about = value_get(leaf, "value_metadata");
    const char *folder = reading->pytree->folder, *type = value_string(value_get(about, "value_type")),
               *name = item->key + strlen(folder) + (*folder != '\0');
    if (type && text_matches_any(type, EMPTY_TYPES))
        return 0;
    if (value_is_true(value_get(about, "skip_deserialize")))
        vec_push(&reading->aggregated, item);
    else if (text_is(type, "string") || text_is(type, "str"))
        read_string(reading, name, item);
    else if (!collides(reading, name, item))
        return pytree_read_array(reading->pytree, name, item, err);
    return 0;
}

static int read_aggregated(struct tree_reading *reading, struct error *err)
{
    if (reading->aggregated.count && pytree_read_aggregate(reading->pytree, false, err) < 0)
        return -1;
    vec_each (item, &reading->aggregated)
        if (!(*item)->tensor && !(*item)->value.ref && !(*item)->first)
            return fail_file(err, EIO,
                             fileset_join(reading->pytree->saved->files, reading->pytree->folder, ORBAX_AGGREGATE),
                             "lacks '%s'; it is from another save", (*item)->key);
    return 0;
}

static int read_tree(struct pytree *pytree, struct value json, const char *file, struct error *err)
{
    struct tree_reading reading = {.pytree = pytree, .file = file};
    struct value leaves = value_get(json, "tree_metadata");
    int rc = value_is_dict(leaves) ? 0 : fail_file(err, EIO, file, "is damaged: it has no tree_metadata");
    pytree->may_omit_fill &= !value_is_true(value_get(json, "store_array_data_equal_to_fill_value"));
    for (size_t i = 0; rc == 0 && i < value_length(leaves); i++)
        rc = read_leaf(&reading, value_at(leaves, i), err);
    if (rc == 0)
        rc = read_aggregated(&reading, err);
    show_value(pytree->saved, pytree->root, "custom_metadata", value_get(json, "custom_metadata"));
    map_free(&reading.by_name);
    map_free(&reading.strings_by_name);
    vec_free(&reading.aggregated);
    pickle_free(reading.strings);
    return rc;
}

static bool uses_ocdbt(const struct listing *listing, struct value json)
{
    vec_each (name, &listing->folders)
        if (text_after(*name, "ocdbt.process_"))
            return true;
    return listing_find(listing, OCDBT_MANIFEST) || value_is_true(value_get(json, "use_ocdbt"));
}

static int read_pytree(struct pytree pytree, struct error *err)
{
    struct saved *saved = pytree.saved;
    const struct listing *listing = fileset_list(saved->files, pytree.folder);
    bool is_oldest = !listing_find(listing, ORBAX_TREE) && listing_find(listing, ORBAX_AGGREGATE);
    struct file *file = fileset_add(saved->files, pytree.folder, is_oldest ? ORBAX_AGGREGATE : ORBAX_TREE);
    struct pickle *json = is_oldest ? NULL : orbax_parse_json(file, err);
    if (!is_oldest && !json)
        return -1;
    struct ocdbt ocdbt = {0};
    file->vital = true;
    pytree.ocdbt = uses_ocdbt(listing, pickle_root(json)) ? &ocdbt : NULL;
    int rc = pytree.ocdbt ? ocdbt_read(&ocdbt, saved, pytree.folder, err) : 0;
    if (rc == 0)
        rc = is_oldest ? pytree_read_aggregate(&pytree, true, err)
                       : read_tree(&pytree, pickle_root(json), file->name, err);
    if (ocdbt.processes > saved->world_size)
        saved->world_size = ocdbt.processes;
    ocdbt_free(&ocdbt);
    pickle_free(json);
    return rc;
}

/* A folder with one such file becomes that value. */
static void read_json_files(struct saved *saved, const struct listing *listing, struct item *top, const char *label)
{
    vec_each (name, &listing->files) {
        struct error err;
        struct file *file =
            text_matches_any(*name, JSON_FILES) ? fileset_add(saved->files, listing->folder, *name) : NULL;
        if (!file || file->stamp.size > LARGEST_SHOWN)
            continue;
        struct pickle *json = orbax_parse_json(file, &err);
        if (!json)
            problems_add_error(saved->problems, text_has_suffix(*name, ".json") ? PROBLEM_NOTE : PROBLEM_DAMAGE, &err);
        else if (!text_has_suffix(*name, ".json"))
            show_value(saved, top, label, pickle_root(json));
        else
            show_value(saved, saved_child(saved, top, label),
                       arena_strndup(&saved->arena, *name, strlen(*name) - strlen(".json")), pickle_root(json));
        pickle_free(json);
    }
}

struct checkpoint_reading {
    struct pytree top;
    bool is_incomplete; /* Something is lost whose leaves nothing names. */
};

static int settle(struct checkpoint_reading *reading, int rc, const struct error *err)
{
    if (rc == 0 || err->code == PAST_LIMIT)
        return rc;
    saved_note_loss(reading->top.saved, err);
    reading->is_incomplete = true;
    return 0;
}

static int read_sub_folder(struct checkpoint_reading *reading, const char *name, const char *handler, struct error *err)
{
    struct pytree pytree = reading->top;
    struct saved *saved = pytree.saved;
    pytree.folder = fileset_join(saved->files, pytree.folder, name);
    const struct listing *listing = fileset_list(saved->files, pytree.folder);
    bool is_declared = handler && (strcasestr(handler, "PyTree") || strstr(handler, "StandardCheckpoint"));
    if (listing_check(listing, err) < 0)
        return -1;
    if (!is_declared && !orbax_has_pytree(listing, saved->files)) {
        read_json_files(saved, listing, pytree.root, name);
        return 0;
    }
    pytree.root = saved_new_child(saved, pytree.root, name);
    return read_pytree(pytree, err);
}

static int read_sub_folders(struct checkpoint_reading *reading, const struct listing *listing, struct value handlers,
                            struct error *err)
{
    struct saved *saved = reading->top.saved;
    struct map present = {0};
    int rc = 0;
    vec_each (name, &listing->folders) {
        map_put(&present, *name, *name);
        if (rc == 0 && **name != '.')
            rc = settle(reading, read_sub_folder(reading, *name, value_string(value_get(handlers, *name)), err), err);
    }
    for (size_t i = 0; rc == 0 && i < value_length(handlers); i++) {
        const char *name = value_string(value_key(handlers, i)), *handler = value_string(value_at(handlers, i));
        if (!name || map_get(&present, name))
            continue;
        error_set_file(err, EIO, fileset_join(saved->files, listing->folder, name),
                       "is missing, though " ORBAX_SAVE " lists it; restore it from a copy");
        saved_note_loss(saved, err);
        reading->is_incomplete |= !handler || !strstr(handler, "Json");
    }
    map_free(&present);
    return rc;
}

int orbax_read(struct saved *saved, const struct unit *unit, struct error *err)
{
    const struct listing *listing = fileset_list(saved->files, unit->folder);
    bool is_committed = orbax_is_committed(saved->files, unit);
    size_t absent = 0;
    struct item *top = arena_copy(&saved->arena, &(struct item){.name = ""}, sizeof *top);
    struct checkpoint_reading reading = {
        .top = {.saved = saved, .folder = unit->folder, .root = top, .may_omit_fill = is_committed, .absent = &absent}};
    struct pickle *json = NULL;
    if (listing_find(listing, ORBAX_SAVE) &&
        !(json = orbax_parse_json(fileset_add(saved->files, unit->folder, ORBAX_SAVE), err)))
        problems_add_error(saved->problems, PROBLEM_DAMAGE, err);
    if (!is_committed) {
        error_set_file(err, EIO, fileset_join(saved->files, unit->folder, ORBAX_SAVE),
                       "records no commit, so the save has not finished or was interrupted; use an earlier step");
        saved_note_loss(saved, err);
    }
    struct value handlers = value_get(pickle_root(json), "item_handlers");
    int rc = orbax_has_pytree(listing, saved->files) || value_string(handlers)
                 ? settle(&reading, read_pytree(reading.top, err), err)
                 : read_sub_folders(&reading, listing, handlers, err);
    show_value(saved, top, "custom_metadata", value_get(pickle_root(json), "custom_metadata"));
    show_value(saved, top, "metrics", value_get(pickle_root(json), "metrics"));
    pickle_free(json);
    if (rc < 0)
        return -1;
    saved->format = "orbax";
    saved->is_pytree |= unit->role == PART_MAIN;
    orbax_name_leaves(saved, unit, top);
    saved->parts.at[saved->parts.count - 1]->incomplete = reading.is_incomplete;
    saved->lost_optimizer |= reading.is_incomplete;
    return 0;
}
