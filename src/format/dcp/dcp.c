/* torch.distributed.checkpoint: __<rank>_<n>.distcp files of items, and a pickle that describes them.
 *
 *   Metadata{state_dict_metadata: {key: TensorStorageMetadata{properties, size, chunks: [{offsets, sizes}]}
 *                                       or BytesStorageMetadata},
 *            planner_data: {key: its path in the state dict},
 *            storage_data: {MetadataIndex{fqn, offset, index}: _StorageInfo{relative_path, offset, length}}}
 *
 * An item is a whole torch.save, perhaps in a zstd frame; or all of a file's tensors share one safetensors image.
 * Without collectives, each rank writes a __<rank>.metadata of its own chunks. */
#include "format/dcp/dcp.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/checked.h"
#include "codec/safetensors.h"
#include "codec/sniff.h"
#include "format/claims.h"
#include "format/dcp/subclasses.h"
#include "format/unfold.h"

struct data_file {
    struct file *file;
    int rank;
    uint64_t end; /* The end of the last item that the metadata puts in the file. */
    struct safetensors image;
    bool image_tried;
};

static int refuse(const struct dcp *dcp, const char *key, const char *why, struct error *err)
{
    return fail_file(err, EINVAL, dcp->metadata->name, "is damaged: %s %s", key ? key : "a key", why);
}

/* The result is absent unless the path is a short list of names and positions. */
static struct value steps_of(struct pickle *heap, struct value path)
{
    struct value steps[MAX_NESTING];
    size_t count = value_length(path);
    if (count == 0 || count >= MAX_NESTING)
        return (struct value){0};
    for (size_t i = 0, bytes = 0; i < count; i++) {
        const char *name = value_string(value_at(path, i));
        int64_t position;
        bytes += name ? strlen(name) : 0;
        if (bytes > MAX_KEY_BYTES || (!name && !value_int(value_at(path, i), &position)))
            return (struct value){0};
        steps[i] = name ? value_new_string(heap, name) : value_new_int(heap, position);
    }
    return value_new_tuple(heap, steps, count);
}

struct item *dcp_make_item(struct saved *saved, struct item *root, const char *key, struct value steps)
{
    struct item *item = root;
    size_t count = value_length(steps);
    for (size_t i = 0; i < count; i++) {
        struct value step = value_at(steps, i);
        bool is_position = !value_string(step);
        char digits[24];
        if (is_position)
            snprintf(digits, sizeof digits, "%" PRId64, value_int_or(step, 0));
        const char *name = is_position ? digits : value_string(step);
        if (is_position != value_is_sequence(item->container))
            item->container = is_position ? value_new_list(saved->values, NULL, 0) : (struct value){0};
        const struct item *existing = saved_find(saved, item, name);
        item = existing && (i + 1 == count || existing->key) ? saved_new_child(saved, item, name)
                                                             : saved_child(saved, item, name);
        if (is_position)
            item->saved_name = step;
    }
    item = count ? item : saved_new_child(saved, item, key);
    item->key = key;
    item->lost = true;
    return item;
}

static struct key *add_key(struct dcp *dcp, const char *name, struct value path)
{
    struct saved *saved = dcp->saved;
    struct key *key = map_get(&dcp->keys, name);
    if (key)
        return key;
    struct value steps = steps_of(saved->values, path);
    name = arena_strdup(&saved->arena, name);
    key = arena_new(&saved->arena, struct key);
    key->number = saved->dcp_keys.count;
    vec_push(&saved->dcp_keys, (struct dcp_key){.folder = dcp->unit->folder,
                                                .key = name,
                                                .item = dcp_make_item(saved, dcp->part->root, name, steps),
                                                .steps = steps});
    map_put(&dcp->keys, name, key);
    vec_push(&dcp->key_list, key);
    return key;
}

static struct dcp_key *record_of(const struct dcp *dcp, const struct key *key)
{
    return &dcp->saved->dcp_keys.at[key->number];
}

static int read_chunks(struct dcp *dcp, struct key *key, struct value chunks, struct error *err)
{
    struct tensor *tensor = key->tensor;
    size_t count = value_length(chunks);
    dcp->saved->piece_count += count;
    key->first = tensor->pieces.count;
    key->sorted = false;
    if (tensor->pieces.capacity == 0)
        tensor->pieces.at = xrealloc(NULL, tensor->pieces.capacity = count, sizeof(struct piece));
    enum { OFFSETS, SIZES, FIELDS };
    struct field_finder finder = {.names = {[OFFSETS] = "offsets", [SIZES] = "sizes"}};
    for (size_t i = 0; i < count; i++) {
        struct value chunk[FIELDS];
        struct box box;
        state_fields(value_state(value_at(chunks, i)), &finder, chunk);
        box.ndim = value_ints(chunk[OFFSETS], box.start, MAX_AXES);
        if (value_ints(chunk[SIZES], box.size, MAX_AXES) != box.ndim || !box_fits(&box, &tensor->shape))
            return refuse(dcp, record_of(dcp, key)->key, "has a chunk that does not lie within it", err);
        tensor_add_piece(tensor, &dcp->saved->arena, &box,
                         (struct source){.kind = SOURCE_LOST, .window = {dcp->metadata}}, 0);
    }
    return 0;
}

static int read_description(struct dcp *dcp, struct key *key, struct value description, struct error *err)
{
    struct dcp_key *record = record_of(dcp, key);
    struct value properties = value_field(description, "properties"), size = value_field(description, "size");
    struct value type = value_is_set(value_field(properties, "dtype")) ? value_field(properties, "dtype")
                                                                       : value_at(value_state(properties), 0);
    enum dtype dtype = torchsave_dtype(type);
    struct shape shape;
    if (value_length(size) > MAX_AXES)
        return fail_file(err, PAST_LIMIT, dcp->metadata->name, "%s is past the limit of %d axes", record->key,
                         MAX_AXES);
    if (!dtype && value_global(type)) {
        problems_add(dcp->saved->problems, PROBLEM_NOTE, "%s: has the dtype %s, which is not read", record->key,
                     value_global(type));
        return 0;
    }
    shape.ndim = value_ints(size, shape.dim, MAX_AXES);
    if (!dtype || !shape_is_sane(&shape))
        return refuse(dcp, record->key, "has an impossible dtype or shape", err);
    if (key->tensor && (key->tensor->dtype != dtype || !shape_equal(&key->tensor->shape, &shape))) {
        vec_push(&key->other_shapes, key->tensor);
        key->tensor = NULL;
    }
    if (!key->tensor)
        key->tensor = record->item->tensor = saved_new_tensor(dcp->saved, dtype, &shape);
    record->item->lost = false;
    if (read_chunks(dcp, key, value_field(description, "chunks"), err) < 0)
        return -1;
    /* Each rank may have a tensor of its own, but the shards of one tensor must agree on its shape. */
    size_t others = key->other_shapes.count;
    if (others &&
        !(dcp->is_rank_local && dcp_is_unsharded(key->tensor) && dcp_is_unsharded(key->other_shapes.at[others - 1])))
        return refuse(dcp, record->key, "has another dtype or shape than other ranks give it", err);
    return 0;
}

static struct data_file *find_file(struct dcp *dcp, const char *name)
{
    struct data_file *data = map_get(&dcp->files_by_name, name);
    if (data)
        return data;
    int64_t numbers[2];
    data = arena_new(&dcp->saved->arena, struct data_file);
    data->file = fileset_add(dcp->saved->files, dcp->unit->folder, name);
    data->rank =
        text_scan(text_last(name, '/'), "__#_#.distcp", numbers) && numbers[0] < MAX_RANKS ? (int)numbers[0] : 0;
    dcp->saved->world_size = max_i64(dcp->saved->world_size, data->rank + 1);
    map_put(&dcp->files_by_name, arena_strdup(&dcp->saved->arena, name), data);
    vec_push(&dcp->files, data);
    return data;
}

static int compare_starts(const void *a, const void *b, void *bytes)
{
    return memcmp(((const struct piece *)a)->start, ((const struct piece *)b)->start, *(size_t *)bytes);
}

/* Chunks are matched by offset. An empty one may share its offset with another, and is then passed over. */
static struct piece *find_piece(struct key *key, const int64_t *start, int64_t hint)
{
    int ndim = key->tensor->shape.ndim;
    struct piece *pieces = key->tensor->pieces.at, wanted = {.start = start};
    size_t low = key->first, high = key->tensor->pieces.count, bytes = (size_t)ndim * sizeof *start;
    if (!pieces)
        return NULL;
    struct piece *found = hint >= 0 && (size_t)hint < high - low ? &pieces[low + (size_t)hint] : NULL;
    if (found && compare_starts(found, &wanted, &bytes) == 0 && found->source.kind == SOURCE_LOST)
        return found;
    if (!key->sorted && low < high)
        qsort_r(pieces + low, high - low, sizeof *pieces, compare_starts, &bytes);
    key->sorted = true;
    for (size_t end = high; low < end;) {
        size_t middle = low + (end - low) / 2;
        if (compare_starts(&pieces[middle], &wanted, &bytes) < 0)
            low = middle + 1;
        else
            end = middle;
    }
    found = NULL;
    for (size_t i = low; i < min_u64(high, low + 64) && compare_starts(&pieces[i], &wanted, &bytes) == 0; i++)
        if (pieces[i].source.kind == SOURCE_LOST && (!found || volume(pieces[i].size, ndim) > 0))
            found = &pieces[i];
    return found;
}

/* In the safetensors format, every item has the offset of the file's one image, whose header lists it by key. */
static void place_in_image(struct dcp *dcp, struct data_file *data, const struct key *key, struct piece *piece)
{
    struct error err;
    struct window rest, item = piece->source.window;
    struct array array;
    struct shape wanted = shape_of(piece->size, key->tensor->shape.ndim);
    if (!data->image_tried) {
        struct window whole = window_whole(data->file);
        window_part(whole, item.offset, whole.length - min_u64(item.offset, whole.length), &rest);
        if (safetensors_open(&data->image, rest, &err) < 0) {
            safetensors_close(&data->image);
            saved_note_loss(dcp->saved, &err);
        }
        data->image_tried = true;
        data->end = data->image.header.ref ? data->image.data.offset + data->image.data.length : data->end;
    }
    piece->source.kind = SOURCE_LOST;
    if (data->image.header.ref && safetensors_array(&data->image, record_of(dcp, key)->key, &array, &err) == 0 &&
        array.dtype == key->tensor->dtype && shape_equal(&array.shape, &wanted))
        piece->source = source_of_array(&array, &dcp->saved->arena);
}

/* The fields of a MetadataIndex, and of a _StorageInfo. */
enum { INDEX_FQN, INDEX_OFFSET, INDEX_HINT, INDEX_FIELDS };
enum { INFO_PATH, INFO_OFFSET, INFO_LENGTH, INFO_TRANSFORMS, INFO_FIELDS };

/* The items of a file come one after another, and share the text of its name. */
struct last_file {
    const char *name;
    struct data_file *data;
};

static int read_place(struct dcp *dcp, const struct value *info, struct last_file *last, struct packed *bytes,
                      struct error *err)
{
    const char *name = value_string(info[INFO_PATH]);
    struct value transforms = info[INFO_TRANSFORMS];
    const char *transform = value_string(value_at(transforms, 0));
    int64_t offset, length;
    if (!name || !value_int(info[INFO_OFFSET], &offset) || !value_int(info[INFO_LENGTH], &length) || offset < 0 ||
        length < 0)
        return refuse(dcp, "an item", "has no file, offset or length", err);
    if (value_length(transforms) > 1 || (value_length(transforms) && !text_is(transform, "stream.zstd/1")))
        return fail_file(err, EINVAL, dcp->metadata->name,
                         "its items went through the extension '%s'; only stream.zstd/1 is read",
                         transform ? transform : "?");
    if (name != last->name)
        *last = (struct last_file){.name = name, .data = find_file(dcp, name)};
    struct data_file *data = last->data;
    *bytes = (struct packed){.window = {.file = data->file, .offset = (uint64_t)offset, .length = (uint64_t)length},
                             .packing = transform ? PACKING_ZSTD : PACKING_NONE,
                             .most = MAX_UNPACKED_OTHER};
    if ((uint64_t)offset + (uint64_t)length > data->end)
        data->end = (uint64_t)offset + (uint64_t)length;
    return 0;
}

static int read_storage(struct dcp *dcp, const struct value *index, const struct value *info, struct last_file *last,
                        struct error *err)
{
    const char *name = value_string(index[INDEX_FQN]);
    struct key *key = name ? map_get(&dcp->keys, name) : NULL;
    struct packed bytes;
    int64_t start[MAX_AXES];
    if (read_place(dcp, info, last, &bytes, err) < 0)
        return -1;
    struct data_file *data = last->data;
    int ndim = key ? value_ints(index[INDEX_OFFSET], start, MAX_AXES) : -1;
    if (key && !key->tensor && ndim < 0) {
        struct packed *known = &record_of(dcp, key)->bytes;
        if (!known->window.file || known->window.file->fault) {
            *known = bytes;
            key->rank = data->rank;
        }
        if (dcp->is_rank_local && range_fits(bytes.window.offset, bytes.window.length, window_whole(data->file).length))
            vec_push(&key->copies, (struct rank_bytes){.rank = data->rank, .bytes = bytes});
    }
    if (!key || !key->tensor || ndim != key->tensor->shape.ndim)
        return 0;
    struct piece *piece = find_piece(key, start, value_int_or(index[INDEX_HINT], -1));
    if (!piece)
        return 0;
    uint64_t raw = (uint64_t)volume(piece->size, ndim) * dtype_size(key->tensor->dtype);
    piece->rank = data->rank;
    piece->source = (struct source){.kind = SOURCE_ITEM, .packing = (uint8_t)bytes.packing, .window = bytes.window};
    piece->source.most = bytes.packing ? raw + MAX_UNPACKED_OTHER : 0;
    if (!bytes.packing && bytes.window.length == raw) /* There is no room for a zip around the data. */
        place_in_image(dcp, data, key, piece);
    return 0;
}

static int read_storage_data(struct dcp *dcp, struct value storage, struct error *err)
{
    struct field_finder in_index = {.names = {[INDEX_FQN] = "fqn", [INDEX_OFFSET] = "offset", [INDEX_HINT] = "index"}};
    struct field_finder in_info = {.names = {[INFO_PATH] = "relative_path",
                                             [INFO_OFFSET] = "offset",
                                             [INFO_LENGTH] = "length",
                                             [INFO_TRANSFORMS] = "transform_descriptors"}};
    struct last_file last = {0};
    for (size_t i = 0, count = value_length(storage); i < count; i++) {
        struct value index[INDEX_FIELDS], info[INFO_FIELDS];
        state_fields(value_state(value_key(storage, i)), &in_index, index);
        state_fields(value_state(value_at(storage, i)), &in_info, info);
        if (read_storage(dcp, index, info, &last, err) < 0)
            return -1;
    }
    return 0;
}

static int check_counts(const struct dcp *dcp, struct value descriptions, struct error *err)
{
    const char *name = dcp->metadata->name;
    size_t chunks = 0;
    if (saved_check_keys(value_length(descriptions), name, err) < 0)
        return -1;
    for (size_t i = 0; i < value_length(descriptions); i++)
        chunks += value_length(value_field(value_at(descriptions, i), "chunks"));
    if (saved_check_size(dcp->saved, chunks, name, err) < 0)
        return -1;
    if (chunks > window_whole(dcp->metadata).length) /* A real chunk takes dozens of bytes to describe. */
        return fail_file(err, PAST_LIMIT, name,
                         "its shared references expand past the limit of one chunk for each byte");
    return 0;
}

static int read_tables(struct dcp *dcp, struct value root, struct error *err)
{
    struct value paths = value_field(root, "planner_data"), storage = value_field(root, "storage_data");
    struct value descriptions = value_field(root, "state_dict_metadata");
    if (!value_is_dict(descriptions) || !value_is_dict(storage))
        return fail_file(err, EINVAL, dcp->metadata->name, "is a pickle, but not DCP's metadata");
    if (check_counts(dcp, descriptions, err) < 0)
        return -1;
    /* planner_data goes first: it alone keeps the state dict's order. */
    for (size_t i = 0, known = value_length(paths); i < known + value_length(descriptions); i++) {
        const char *name = value_string(i < known ? value_key(paths, i) : value_key(descriptions, i - known));
        if (!name)
            return refuse(dcp, NULL, "is not text", err);
        if (strlen(name) > MAX_KEY_BYTES)
            return fail_file(err, PAST_LIMIT, dcp->metadata->name, "a key is past the limit of %d bytes",
                             MAX_KEY_BYTES);
        if (saved_check_size(dcp->saved, 0, dcp->metadata->name, err) < 0)
            return -1;
        struct key *key = add_key(dcp, name, value_at(paths, i));
        struct value description = i < known ? (struct value){0} : value_at(descriptions, i - known);
        if (value_is_set(value_field(description, "chunks")) && read_description(dcp, key, description, err) < 0)
            return -1;
    }
    return read_storage_data(dcp, storage, err);
}

static int read_metadata(struct dcp *dcp, const char *name, bool *parsed, struct error *err)
{
    dcp->metadata = fileset_add(dcp->saved->files, dcp->unit->folder, name);
    struct pickle *pickle = pickle_parse(window_whole(dcp->metadata), err);
    *parsed = pickle != NULL;
    int rc = pickle ? read_tables(dcp, pickle_root(pickle), err) : sniff_explain(window_whole(dcp->metadata), err);
    pickle_free(pickle);
    return rc;
}

static int read_all_metadata(struct dcp *dcp, const struct listing *listing, struct error *err)
{
    struct saved *saved = dcp->saved;
    const char *global = listing_find(listing, ".metadata");
    int64_t numbers[2], ranks = 0, read = 0;
    bool parsed;
    vec_each (name, &listing->files)
        if ((text_scan(*name, "__#_#.distcp", numbers) || text_scan(*name, "__#.metadata", numbers)) &&
            numbers[0] < MAX_RANKS)
            ranks = max_i64(ranks, numbers[0] + 1);
    saved->world_size = max_i64(saved->world_size, ranks);
    if (global)
        return read_metadata(dcp, global, &parsed, err);
    vec_each (name, &listing->files)
        dcp->is_rank_local |= text_scan(*name, "__#.metadata", numbers);
    for (int64_t rank = 0; dcp->is_rank_local && rank < ranks; rank++) {
        int rc = read_metadata(dcp, arena_format(&saved->arena, "__%" PRId64 ".metadata", rank), &parsed, err);
        if (rc < 0 && (parsed || err->code == PAST_LIMIT))
            return -1;
        if (rc < 0)
            saved_note_loss(saved, err);
        dcp->part->incomplete |= rc < 0;
        read += rc == 0;
    }
    if (!dcp->is_rank_local)
        return fail_file(err, ENOENT, fileset_join(saved->files, listing->folder, ".metadata"),
                         "is missing, so the save did not finish; nothing names what the .distcp files hold. Use an "
                         "earlier step");
    return read ? 0 : -1;
}

static int compare_ends(const void *a, const void *b)
{
    uint64_t ours = (*(struct data_file *const *)a)->end, theirs = (*(struct data_file *const *)b)->end;
    return (ours > theirs) - (ours < theirs);
}

/* A file that has exactly the length which another should have was swapped with it. It is condemned, since some of
 * its items might happen to fit. */
static void check_lengths(struct dcp *dcp)
{
    struct error err;
    vec_sort(&dcp->files, compare_ends);
    vec_each (each, &dcp->files) {
        struct data_file *data = *each, wanted = {.end = (uint64_t)data->file->stamp.size}, *probe = &wanted;
        struct data_file **other = wanted.end == data->end
                                       ? NULL
                                       : bsearch(&probe, dcp->files.at, dcp->files.count, sizeof probe, compare_ends);
        if (other && wanted.end && (wanted.end < data->end || (uint64_t)(*other)->file->stamp.size == data->end))
            file_condemn(data->file,
                         "has the length that %s should have; files were swapped, or copied over each other",
                         (*other)->file->name);
        if (file_check(data->file, &err) < 0) {
            saved_note_loss(dcp->saved, &err);
        } else if (wanted.end < data->end) {
            error_set_file(&err, EIO, data->file->name,
                           "is cut short at %" PRIu64 " of %" PRIu64 " bytes; restore it from a copy", wanted.end,
                           data->end);
            if (wanted.end < KiB)
                sniff_explain(window_whole(data->file), &err);
            saved_note_loss(dcp->saved, &err);
        }
    }
}

int dcp_use_item(void *context, size_t index, struct unfolder *unfolder, struct error *err)
{
    struct item *item = ((struct item **)context)[index];
    item->lost = false;
    int rc = unfold(unfolder, unfolder->save->root, item, err);
    item->lost |= rc < 0;
    return rc;
}

static int read_bytes_items(struct dcp *dcp, struct error *err)
{
    VEC(struct torch_file) files = {0};
    VEC(struct item *) items = {0};
    vec_each (key, &dcp->key_list) {
        const struct dcp_key *record = record_of(dcp, *key);
        const struct window *window = &record->bytes.window;
        if (window->file && range_fits(window->offset, window->length, window_whole(window->file).length)) {
            vec_push(&files, (struct torch_file){.bytes = record->bytes, .rank = (*key)->rank});
            vec_push(&items, record->item);
        }
    }
    int rc = unfold_each(dcp->saved, files.at, files.count, dcp_use_item, items.at, err);
    vec_each (key, &dcp->key_list) {
        const struct dcp_key *record = record_of(dcp, *key);
        if (record->item->lost)
            problems_add(dcp->saved->problems, PROBLEM_DAMAGE,
                         record->bytes.window.file ? "%s: is lost with %s"
                                                   : "%s: is named in %s, but nothing usable was saved for it",
                         record->key,
                         record->bytes.window.file ? record->bytes.window.file->name : dcp->metadata->name);
    }
    vec_free(&files);
    vec_free(&items);
    return rc;
}

int dcp_read(struct saved *saved, const struct unit *unit, struct error *err)
{
    struct dcp dcp = {.saved = saved, .unit = unit, .part = saved_add_part(saved, unit->label, unit->role)};
    dcp.part->ordered = true;
    saved->format = "dcp";
    size_t first_key = saved->dcp_keys.count;
    int rc = read_all_metadata(&dcp, fileset_list(saved->files, unit->folder), err);
    if (rc == 0) {
        check_lengths(&dcp);
        rc = read_bytes_items(&dcp, err) < 0 ? -1 : dcp_open_subclasses(saved, first_key, err);
        claims_settle(saved, dcp.part, 1);
        if (rc == 0 && dcp.is_rank_local)
            rc = dcp_keep_rank_values(&dcp, err);
    } else if (*unit->folder && dcp.key_list.count == 0 && err->code != PAST_LIMIT) {
        /* The folders beside this one may still be of use. */
        saved_note_loss(saved, err);
        dcp.part->incomplete = true;
        rc = 0;
    }
    vec_each (data, &dcp.files)
        safetensors_close(&(*data)->image);
    vec_each (key, &dcp.key_list) {
        vec_free(&(*key)->other_shapes);
        vec_free(&(*key)->copies);
    }
    vec_free(&dcp.files);
    vec_free(&dcp.key_list);
    map_free(&dcp.keys);
    map_free(&dcp.files_by_name);
    return rc;
}
