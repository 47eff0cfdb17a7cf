/* torchsnapshot. Its manifest has an entry for each container and leaf of each rank's state dicts, under the key
 * "<rank>/<path>". A number or a text lies in its entry, a tensor is a range of a file, and any other object is a
 * torch.save of its own. */
#include <inttypes.h>

#include "base/checked.h"
#include "codec/item.h"
#include "codec/sniff.h"
#include "format/claims.h"
#include "format/table.h"
#include "format/unfold.h"

static const char METADATA[] = ".snapshot_metadata";

struct snapshot {
    struct saved *saved;
    const struct unit *unit;
    const char *name; /* of the metadata */
    struct value manifest;
    int64_t ranks;
    struct part *main;
    struct map sides;      /* the parts of what each rank has for itself, by their keys */
    struct map claimed;    /* the ranges that each item has, since several ranks may name a replicated one */
    struct map is_sharded; /* the items whose whole shape is that of their shards together */
    VEC(struct torch_file) objects;
    VEC(struct item *) object_items;
    struct arena arena;
};

static int fail_malformed(const struct snapshot *snapshot, const char *key, struct error *err)
{
    return fail_file(err, EIO, snapshot->name, "is damaged: the entry '%.200s' is malformed", key ? key : "");
}

/* Only the percent sign and the slash are escaped. */
static char *unescaped(char *name)
{
    char *to = name;
    for (const char *from = name; *from;) {
        bool is_slash = text_after(from, "%2F"), is_escape = is_slash || text_after(from, "%25");
        *to++ = is_slash ? '/' : *from;
        from += is_escape ? 3 : 1;
    }
    *to = '\0';
    return name;
}

/* The entries of a list come in no order, and its items must be in theirs. */
static struct item *member(struct snapshot *snapshot, struct item *parent, const char *name)
{
    int64_t position, last = -1;
    if (value_is_sequence(parent->container) && text_to_count(name, &position) &&
        (size_t)position < value_length(snapshot->manifest) &&
        (!parent->last || text_to_count(parent->last->name, &last)))
        while (++last <= position)
            saved_child(snapshot->saved, parent, arena_format(&snapshot->arena, "%" PRId64, last))->saved_name =
                value_new_int(snapshot->saved->values, last);
    return saved_child(snapshot->saved, parent, name);
}

/* Generators and data loaders differ between the ranks of a sound save, which a model's replicas must not. */
static struct item *top_item(struct snapshot *snapshot, const char *name)
{
    if (filename_role(name) != PART_SIDE)
        return saved_child(snapshot->saved, snapshot->main->root, name);
    struct part *side = map_get(&snapshot->sides, name);
    if (!side) {
        side = saved_add_part(snapshot->saved, fileset_join(snapshot->saved->files, snapshot->unit->folder, name),
                              PART_SIDE);
        map_put(&snapshot->sides, name, side);
    }
    return side->root;
}

static struct item *item_at(struct snapshot *snapshot, const char *key, int *rank, struct error *err)
{
    char *rest = arena_strdup(&snapshot->arena, key);
    int64_t number;
    struct item *item = NULL;
    if (!key || !text_to_count(strsep(&rest, "/"), &number) || number >= snapshot->ranks || !rest) {
        fail_malformed(snapshot, key, err);
        return NULL;
    }
    for (int depth = 0; rest; depth++) {
        const char *name = unescaped(strsep(&rest, "/"));
        if (depth == MAX_NESTING || strlen(name) > MAX_KEY_BYTES) {
            error_set_file(err, PAST_LIMIT, snapshot->name, "a key is past the limit of %d bytes or %d levels",
                           MAX_KEY_BYTES, MAX_NESTING);
            return NULL;
        }
        item = item ? member(snapshot, item, name) : top_item(snapshot, name);
    }
    *rank = (int)number;
    return saved_check_size(snapshot->saved, 1, snapshot->name, err) < 0 ? NULL : item;
}

static int read_container(struct snapshot *snapshot, struct value entry, struct item *item, struct error *err)
{
    struct saved *saved = snapshot->saved;
    struct value keys = value_get(entry, "keys");
    if (saved_check_keys(value_length(keys), snapshot->name, err) < 0)
        return -1;
    if (!item->container.ref)
        item->container = text_is(value_string(value_get(entry, "type")), "list")
                              ? value_new_list(saved->values, NULL, 0)
                              : value_new_dict(saved->values, NULL, 0);
    for (size_t i = 0; i < value_length(keys); i++) {
        struct buffer name = {0};
        struct value key = value_at(keys, i);
        value_key_text(&name, key);
        struct item *child = saved_child(
            saved, item, value_kind(key) == VALUE_BOOL ? value_is_true(key) ? "True" : "False" : buffer_text(&name));
        if (!value_string(key) && !child->saved_name.ref)
            child->saved_name = value_copy(saved->values, key);
        buffer_free(&name);
    }
    return 0;
}

static bool decode_base64(const char *text, struct buffer *bytes)
{
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    size_t length = strspn(text, digits);
    for (size_t i = 0, bits = 0, held = 0; i < length; i++) {
        bits = bits << 6 | (size_t)(strchr(digits, text[i]) - digits);
        held += 6;
        if (held >= 8)
            buffer_char(bytes, (char)(bits >> (held -= 8)));
    }
    return !text[length + strspn(text + length, "=")];
}

/* Absent if it is malformed. A float is the base64 of its bytes. */
static struct value primitive_of(struct pickle *heap, const char *type, struct value spelt)
{
    const char *text = value_string(spelt);
    struct buffer bytes = {0};
    struct value value = {0};
    double number;
    if (text_is(type, "str") && value_kind(spelt) == VALUE_STRING)
        return value_copy(heap, spelt);
    if (text_is(type, "bool") && (text_is(text, "True") || text_is(text, "False")))
        return value_new_bool(heap, *text == 'T');
    if (text_is(type, "int") && text && !text[strspn(text, "-0123456789")])
        return value_parse_json(heap, text, strlen(text), "", &(struct error){0});
    bool is_base64 = text && decode_base64(text, &bytes);
    if (is_base64 && text_is(type, "bytes"))
        value = value_new_bytes(heap, VALUE_BYTES, buffer_text(&bytes), bytes.length);
    else if (is_base64 && text_is(type, "float") && bytes.length == sizeof number)
        value = value_new_float(heap, *(double *)memcpy(&number, bytes.data, sizeof number));
    buffer_free(&bytes);
    return value;
}

static bool find_window(struct snapshot *snapshot, struct value entry, struct window *window)
{
    const char *location = value_string(value_get(entry, "location"));
    struct value range = value_get(entry, "byte_range");
    int64_t ends[2];
    if (!location)
        return false;
    *window = window_whole(fileset_add(snapshot->saved->files, snapshot->unit->folder, location));
    if (!value_is_set(range))
        return true;
    if (value_ints(range, ends, 2) != 2 || ends[0] < 0 || ends[1] < ends[0])
        return false;
    window->offset = (uint64_t)ends[0];
    window->length = (uint64_t)(ends[1] - ends[0]);
    return true;
}

static bool is_new_range(struct snapshot *snapshot, const struct item *item, struct window window)
{
    const char *key = arena_format(&snapshot->arena, "%" PRIu64 " %s", window.offset, window.file->name);
    bool is_new = !map_get_in(&snapshot->claimed, item, key);
    map_put_in(&snapshot->claimed, item, key, key);
    return is_new;
}

static int locate_array(struct value entry, struct window window, struct array *array, struct error *err)
{
    struct file *file = window.file;
    const char *serializer = value_string(value_get(entry, "serializer"));
    struct array wanted = *array;
    if (file_check(file, err) < 0)
        return -1;
    if (text_is(serializer, "torch_save")) {
        if (item_locate((struct packed){.window = window}, array, err) < 0)
            return -1;
        if (array->dtype == wanted.dtype && shape_equal(&array->shape, &wanted.shape))
            return 0;
    } else if (!text_is(serializer, "buffer_protocol")) {
        return fail_file(err, EINVAL, file->name, "has the serializer '%.80s', which ckptfs cannot read",
                         serializer ? serializer : "?");
    } else if (array_fill(array, wanted.dtype, &wanted.shape, window) &&
               range_fits(window.offset, window.length, (uint64_t)file->stamp.size)) {
        return 0;
    }
    error_set_file(err, EIO, file->name,
                   "is cut short or of another save: it has %" PRId64 " bytes; restore it from a copy",
                   file->stamp.size);
    return sniff_explain(window_whole(file), err);
}

static bool take_shape(struct value list, struct shape *shape)
{
    shape->ndim = value_ints(list, shape->dim, MAX_AXES);
    return shape->ndim >= 0 && shape_is_sane(shape);
}

static enum dtype dtype_of(struct value entry)
{
    return dtype_from_torch(text_after(value_string(value_get(entry, "dtype")), "torch."));
}

/* Where a tensor lies in a larger one. Without `start` it is whole. */
struct place {
    int rank;
    enum placement placement;
    const struct shape *whole, *start;
};

static bool claim_tensor(struct snapshot *snapshot, struct value entry, struct item *item, struct place place)
{
    struct array described = {.dtype = dtype_of(entry), .lost = true};
    struct error err;
    if (!take_shape(value_get(entry, "shape"), &described.shape) ||
        !find_window(snapshot, entry, &described.storage.window) ||
        (place.start && place.start->ndim != described.shape.ndim) || described.dtype == DT_NONE)
        return false;
    struct box box = box_of(place.start ? place.start->dim : NULL, described.shape.dim, described.shape.ndim);
    if (place.whole && (place.whole->ndim != box.ndim || !box_fits(&box, place.whole)))
        return false;
    if (shape_count(&described.shape) && !is_new_range(snapshot, item, described.storage.window))
        return true;
    struct array array = described;
    if (locate_array(entry, described.storage.window, &array, &err) < 0) {
        saved_note_loss(snapshot->saved, &err);
        array = described;
    }
    claim_array(snapshot->saved, item, place.rank, &array, place.placement, place.whole, box.start);
    return true;
}

static bool claim_boxes(struct snapshot *snapshot, struct value list, struct item *item, struct place place)
{
    struct shape start;
    place.start = &start;
    for (size_t i = 0; i < value_length(list); i++)
        if (!take_shape(value_get(value_at(list, i), "offsets"), &start) ||
            !claim_tensor(snapshot, value_get(value_at(list, i), "tensor"), item, place))
            return false;
    return value_is_sequence(list);
}

static bool queue_object(struct snapshot *snapshot, struct value entry, struct item *item, int rank)
{
    struct window window;
    if (!find_window(snapshot, entry, &window))
        return false;
    if (is_new_range(snapshot, item, window)) {
        vec_push(&snapshot->objects, (struct torch_file){.bytes = {.window = window}, .rank = rank});
        vec_push(&snapshot->object_items, item);
    }
    return true;
}

static bool read_leaf(struct snapshot *snapshot, const char *type, struct value entry, struct item *item, int rank)
{
    struct shape whole;
    if (text_is(type, "object") || (text_is(type, "Tensor") && dtype_of(entry) == DT_NONE))
        return queue_object(snapshot, entry, item, rank);
    if (text_is(type, "Tensor"))
        return claim_tensor(snapshot, entry, item, (struct place){.rank = rank});
    if (text_is(type, "ChunkedTensor"))
        return take_shape(value_get(entry, "shape"), &whole) &&
               claim_boxes(snapshot, value_get(entry, "chunks"), item, (struct place){.rank = rank, .whole = &whole});
    if (text_is(type, "ShardedTensor") || text_is(type, "DTensor")) {
        map_put_in(&snapshot->is_sharded, item, "", item);
        return claim_boxes(snapshot, value_get(entry, "shards"), item,
                           (struct place){.rank = rank, .placement = PLACED_SHARD});
    }
    struct value value = primitive_of(snapshot->saved->values, type, value_get(entry, "serialized_value")),
                 first = claims_first_value(item);
    if (value.ref)
        claim_value(snapshot->saved, item, rank,
                    value_kind(first) == value_kind(value) && value_equal(first, value) ? first : value);
    return value.ref;
}

static int read_entries(struct snapshot *snapshot, bool containers, struct error *err)
{
    for (size_t i = 0; i < value_length(snapshot->manifest); i++) {
        struct value entry = value_at(snapshot->manifest, i);
        const char *key = value_string(value_key(snapshot->manifest, i)),
                   *type = value_string(value_get(entry, "type"));
        int rank;
        if (containers != (text_is(type, "list") || text_is(type, "dict") || text_is(type, "OrderedDict")))
            continue;
        struct item *item = item_at(snapshot, key, &rank, err);
        if (!item || (containers && read_container(snapshot, entry, item, err) < 0))
            return -1;
        if (!containers && !read_leaf(snapshot, type, entry, item, rank))
            return fail_malformed(snapshot, key, err);
    }
    return 0;
}

static int unfold_object(void *context, size_t index, struct unfolder *unfolder, struct error *err)
{
    const struct snapshot *snapshot = context;
    return unfold(unfolder, unfolder->save->root, snapshot->object_items.at[index], err);
}

static void finish_items(struct snapshot *snapshot, struct item *item)
{
    if (item->claims && map_get_in(&snapshot->is_sharded, item, ""))
        claims_infer_whole(item, true);
    if (!item->claims && !item->first && item->container.ref)
        item->value = item->container;
    else if (!item->claims && !item->first && item->parent)
        item->lost = true;
    item_each (child, item)
        finish_items(snapshot, child);
}

static int read_manifest(struct snapshot *snapshot, struct error *err)
{
    struct saved *saved = snapshot->saved;
    size_t first = saved->parts.count;
    if (!value_is_dict(snapshot->manifest) || snapshot->ranks < 1 || snapshot->ranks > MAX_RANKS)
        return fail_file(err, EIO, snapshot->name, "is damaged: it has no manifest, or no world size");
    snapshot->main = saved_add_part(saved, snapshot->unit->label, snapshot->unit->role);
    snapshot->main->ordered = true;
    if (read_entries(snapshot, true, err) < 0 || read_entries(snapshot, false, err) < 0 ||
        unfold_each(saved, snapshot->objects.at, snapshot->objects.count, unfold_object, snapshot, err) < 0)
        return -1;
    for (size_t i = first, end = saved->parts.count; i < end; i++) {
        finish_items(snapshot, saved->parts.at[i]->root);
        claims_settle(saved, saved->parts.at[i], snapshot->ranks);
    }
    saved->format = "torchsnapshot";
    saved->world_size = snapshot->ranks;
    return 0;
}

static struct pickle *parse_metadata(struct file *file, struct error *err)
{
    struct buffer text = {0};
    struct pickle *json = NULL;
    if (window_read_text(window_whole(file), &text, err) == 0) {
        if (text_after(buffer_text(&text), "version:"))
            error_set_file(
                err, EINVAL, file->name,
                "is in YAML, which ckptfs cannot read; restore it and take it again with torchsnapshot 0.1.0 or later");
        else if (!(json = pickle_from_json(buffer_text(&text), text.length, file->name, err)))
            sniff_explain(window_whole(file), err);
    }
    buffer_free(&text);
    return json;
}

/* The metadata is written last. */
static bool snapshot_is_complete(struct fileset *files, const struct unit *unit)
{
    return listing_find(fileset_list(files, unit->folder), METADATA);
}

static int read_snapshot(struct saved *saved, const struct unit *unit, struct error *err)
{
    struct file *file = fileset_add(saved->files, unit->folder, METADATA);
    if (!snapshot_is_complete(saved->files, unit))
        return fail_file(err, EIO, file->name,
                         "is missing, so the save has not finished or was interrupted; use an earlier one");
    struct pickle *json = parse_metadata(file, err);
    if (!json)
        return -1;
    file->vital = true;
    struct snapshot snapshot = {.saved = saved,
                                .unit = unit,
                                .name = file->name,
                                .manifest = value_get(pickle_root(json), "manifest"),
                                .ranks = value_int_or(value_get(pickle_root(json), "world_size"), 0)};
    int rc = read_manifest(&snapshot, err);
    map_free(&snapshot.sides);
    map_free(&snapshot.claimed);
    map_free(&snapshot.is_sharded);
    vec_free(&snapshot.objects);
    vec_free(&snapshot.object_items);
    arena_free(&snapshot.arena);
    pickle_free(json);
    return rc;
}

/* Before it has its metadata, a snapshot has only a folder for each rank, and some for what the ranks share. */
static bool is_unfinished(const struct listing *listing)
{
    static const char *const shared[] = {"batched", "sharded", "replicated", "replicated_sharded", NULL};
    bool has_batches = false;
    int64_t rank;
    vec_each (name, &listing->folders) {
        has_batches |= text_is(*name, shared[0]);
        if (!text_matches_any(*name, shared) && !text_to_count(*name, &rank))
            return false;
    }
    return has_batches && !listing->files.count;
}

static void find_snapshot(struct scan *scan)
{
    bool found = is_unfinished(scan->listing);
    scan_each (name, scan) {
        if (text_is(*name, METADATA)) {
            scan_take(scan, *name);
            found = true;
        }
    }
    if (found)
        scan_add_folder(scan)->owns_sub_folders = true;
}

const struct format torchsnapshot_format = {
    .find = find_snapshot,
    .is_complete = snapshot_is_complete,
    .read = read_snapshot,
    .looked_for = "torchsnapshot's .snapshot_metadata",
    .needs_completion = true,
    .folder_files = (const char *const[]){METADATA, NULL},
};
