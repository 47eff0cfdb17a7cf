/*   zip:     <folder>/data.pkl, <folder>/data/<key>..., <folder>/byteorder
 *   legacy:  five pickles (magic, version, system, the object, the storage keys), then for each key a count and bytes
 *
 * In both, a tensor is a call of _rebuild_tensor_v2(storage, offset, size, stride, ...), and a storage is the
 * persistent id ('storage', class, key, device, count). */
#include "codec/torchsave.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/checked.h"
#include "base/text.h"
#include "codec/pickle_write.h"
#include "codec/sniff.h"

enum { ID_CLASS = 1, ID_KEY, ID_DEVICE, ID_COUNT, ID_VIEW };
enum { ARG_STORAGE, ARG_OFFSET, ARG_SIZE, ARG_STRIDE, ARG_AFTER_HOOKS = 6 };
enum { MOST_WRAPPERS = 8 };

/* Calls whose first argument is the tensor itself. */
static const char *const WRAPPERS[] = {"_rebuild_parameter", "_rebuild_parameter_with_state"};

struct legacy_storage {
    size_t element_size;
    int64_t count;
    struct window window;
    bool present;
};

static const char *name_of(const struct torchsave *save)
{
    return save->window.file->name;
}

enum dtype torchsave_dtype(struct value global)
{
    return dtype_from_torch(text_after(value_global(global), "torch."));
}

static enum dtype storage_dtype(struct value id)
{
    static const struct {
        const char *class;
        enum dtype dtype;
    } others[] = {{"UntypedStorage", DT_UINT8},
                  {"QUInt8Storage", DT_UINT8},
                  {"QInt8Storage", DT_INT8},
                  {"QInt32Storage", DT_INT32}};
    const char *class = value_global(value_at(id, ID_CLASS));
    class = class ? text_last(class, '.') : NULL;
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (text_is(class, others[i].class))
            return others[i].dtype;
    return dtype_from_storage(class);
}

static struct zip_entry *find_entry(const struct torchsave *save, const char *prefix, const char *key)
{
    char name[MAX_KEY_BYTES];
    int length = snprintf(name, sizeof name, "%s/%s%s", save->folder, prefix, key);
    return (size_t)length < sizeof name ? zip_find(&save->zip, name) : NULL;
}

static int open_entry(struct torchsave *save, struct zip_entry *entry, struct window *plain, struct error *err)
{
    struct packed packed;
    if (zip_locate(&save->zip, entry, &packed, err) < 0)
        return -1;
    packed.most = min_u64(packed.most, MAX_UNPACKED_OTHER);
    return unpack_acquire(&packed, plain, err);
}

static int open_zip(struct torchsave *save, bool salvage, struct error *err)
{
    if (zip_open(&save->zip, save->window, err) < 0) {
        if (!salvage)
            return -1;
        struct error ignored;
        sniff_explain(save->window, err);
        save->damage = memcpy(xmalloc(sizeof *err), err, sizeof *err);
        zip_close(&save->zip);
        if (zip_salvage(&save->zip, save->window, &ignored) < 0)
            return -1;
    }
    struct zip_entry *pickled = NULL;
    vec_each (entry, &save->zip.entries)
        if (!pickled && text_is(strchr(entry->name, '/'), "/data.pkl"))
            pickled = entry;
    if (!pickled)
        return save->damage ? -1
                            : fail_file(err, EINVAL, name_of(save),
                                        "is a zip, but not one that torch.save wrote: it has no data.pkl");
    save->folder = arena_strndup(&save->arena, pickled->name, strcspn(pickled->name, "/"));
    struct zip_entry *order = find_entry(save, "", "byteorder");
    save->big_endian = order && order->size == strlen("big");

    struct window plain;
    if (open_entry(save, pickled, &plain, err) < 0)
        return -1;
    save->pickle = pickle_parse(plain, err);
    unpack_release(plain);
    return save->pickle ? 0 : -1;
}

/* The size of a storage's elements is recorded only where a tensor uses it. */
static void note_storage(struct torchsave *save, struct value id)
{
    const char *key = value_string(value_at(id, ID_KEY));
    if (!key || !storage_dtype(id) || map_get(&save->legacy_storages, key))
        return;
    struct legacy_storage *storage = arena_new(&save->arena, struct legacy_storage);
    storage->element_size = dtype_size(storage_dtype(id));
    storage->count = value_int_or(value_at(id, ID_COUNT), -1);
    map_put(&save->legacy_storages, key, storage);
}

static int place_legacy_storages(struct torchsave *save, struct value keys, struct window rest, struct error *err)
{
    for (size_t i = 0; i < pickle_persistent_count(save->pickle); i++)
        note_storage(save, pickle_persistent_id(save->pickle, i));
    struct legacy_storage *previous = NULL;
    for (size_t i = 0; i < value_length(keys); i++) {
        const char *key = value_string(value_at(keys, i));
        struct legacy_storage *storage = key ? map_get(&save->legacy_storages, key) : NULL;
        uint64_t count, bytes;
        if (!storage)
            return fail_file(err, EINVAL, name_of(save), "holds a storage of an unknown type");
        bool counted = window_read(rest, 0, &count, sizeof count, err) == 0;
        if (counted && count != (uint64_t)storage->count && previous) /* a tail of zeros may begin inside that one */
            previous->present = false;
        if (!counted || count != (uint64_t)storage->count || !checked_mul(count, storage->element_size, &bytes) ||
            !window_part(rest, sizeof count, bytes, &storage->window))
            return fail_file(err, EIO, name_of(save),
                             "is cut short or damaged at byte %" PRIu64 "; restore it from a copy", rest.offset);
        storage->present = true;
        previous = storage;
        window_part(rest, sizeof count + bytes, rest.length - sizeof count - bytes, &rest);
    }
    return 0;
}

static int open_legacy(struct torchsave *save, bool salvage, struct error *err)
{
    enum { OBJECT = 3, KEYS };
    struct window rest = save->window;
    int rc = 0;
    for (int number = 0; number <= KEYS; number++) {
        struct pickle *pickle = pickle_parse(rest, err);
        if (!pickle)
            return -1;
        window_part(rest, pickle_length(pickle), rest.length - pickle_length(pickle), &rest);
        if (number == KEYS)
            rc = place_legacy_storages(save, pickle_root(pickle), rest, err);
        if (number == OBJECT)
            save->pickle = pickle;
        else
            pickle_free(pickle);
    }
    if (rc == 0 || !salvage || err->code != EIO)
        return rc;
    sniff_explain(save->window, err);
    save->damage = memcpy(xmalloc(sizeof *err), err, sizeof *err);
    return 0;
}

int torchsave_open(struct torchsave *save, struct packed bytes, bool salvage, struct error *err)
{
    *save = (struct torchsave){.packed = bytes};
    if (unpack_acquire(&bytes, &save->window, err) < 0)
        return -1;
    struct window window = save->window;
    enum content content = sniff_content(window);
    int rc;
    if (content == CONTENT_ZIP)
        rc = open_zip(save, salvage, err);
    else if (content == CONTENT_LEGACY_TORCH)
        rc = open_legacy(save, salvage, err);
    else if (content == CONTENT_PICKLE)
        rc = (save->pickle = pickle_parse(window, err)) ? 0 : -1;
    else
        rc = fail_file(err, EINVAL, name_of(save), "what lies at byte %" PRIu64 " was not written by torch.save",
                       window.offset);
    save->root = pickle_root(save->pickle);
    return rc < 0 ? sniff_explain(window, err) : 0;
}

void torchsave_close(struct torchsave *save)
{
    unpack_release(save->window);
    pickle_free(save->pickle);
    free(save->damage);
    zip_close(&save->zip);
    map_free(&save->legacy_storages);
    arena_free(&save->arena);
    *save = (struct torchsave){0};
}

static bool is_subclass(struct value value)
{
    return value_is_a(value, "_rebuild_from_type_v2") || value_is_a(value, "_rebuild_from_type");
}

struct value torchsave_unwrap(struct value value, struct value *subclass)
{
    for (int depth = 0; depth < MOST_WRAPPERS; depth++)
        for (size_t i = 0; i < COUNT_OF(WRAPPERS); i++)
            if (value_is_a(value, WRAPPERS[i]))
                value = value_at(value_arguments(value), 0);
    if (subclass)
        *subclass = is_subclass(value) ? value_at(value_arguments(value), 3) : (struct value){0};
    return value;
}

struct tensor_call {
    struct value arguments, id, flags;
    enum dtype dtype;
};

static bool find_call(struct value value, struct tensor_call *call)
{
    value = torchsave_unwrap(value, NULL);
    if (value_is_a(value, "_rebuild_device_tensor_from_cpu_tensor"))
        value = value_at(value_arguments(value), 0);
    struct value arguments = value_arguments(value);
    const char *function = is_subclass(value) ? value_global(value_at(arguments, 0)) : value_class(value);
    const char *version = text_after(function, "torch._utils._rebuild_tensor");
    call->arguments = is_subclass(value) ? value_at(arguments, 2) : arguments;
    call->id = value_arguments(value_at(call->arguments, ARG_STORAGE));
    bool names_dtype = text_is(version, "_v3");
    call->dtype = names_dtype ? torchsave_dtype(value_at(call->arguments, ARG_AFTER_HOOKS)) : storage_dtype(call->id);
    call->flags = value_at(call->arguments, ARG_AFTER_HOOKS + (size_t)names_dtype);
    return (version || text_is(function, "torch._utils._rebuild_qtensor")) && call->dtype &&
           value_kind(value_at(call->arguments, ARG_STORAGE)) == VALUE_PERSISTENT;
}

bool torchsave_is_array(struct value value)
{
    struct tensor_call call;
    return find_call(value, &call);
}

static int find_storage(struct torchsave *save, struct value id, struct array *array, struct error *err)
{
    const char *key = value_string(value_at(id, ID_KEY));
    struct zip_entry *entry = key && save->folder ? find_entry(save, "data/", key) : NULL;
    const struct legacy_storage *legacy = key ? map_get(&save->legacy_storages, key) : NULL;
    if (entry) {
        array->crc = entry->crc;
        return zip_locate(&save->zip, entry, &array->storage, err);
    }
    if (legacy && legacy->present && !value_is_set(value_at(id, ID_VIEW))) {
        array->storage = (struct packed){legacy->window, PACKING_NONE, legacy->window.length};
        return 0;
    }
    array->lost = true;
    array->storage = (struct packed){{save->packed.window.file, 0, 0}, PACKING_NONE, MAX_TENSOR_BYTES};
    return save->damage ? 0 : fail_file(err, EIO, name_of(save), "a tensor's storage is not in the file");
}

int torchsave_array(struct torchsave *save, struct value value, struct array *array, struct error *err)
{
    struct tensor_call call;
    if (!find_call(value, &call))
        return fail_file(err, EINVAL, name_of(save), "holds something else where a dense tensor should be");
    *array = (struct array){.dtype = call.dtype};
    array->fixes = (save->big_endian ? FIX_SWAP : 0) |
                   (value_is_true(value_get(call.flags, "conj")) ? FIX_CONJUGATE : 0) |
                   (value_is_true(value_get(call.flags, "neg")) ? FIX_NEGATE : 0);
    if (value_length(value_at(call.arguments, ARG_SIZE)) > MAX_AXES)
        return fail_file(err, PAST_LIMIT, name_of(save), "a tensor is past the limit of %d axes", MAX_AXES);
    int64_t offset;
    uint64_t span;
    array->shape.ndim = value_ints(value_at(call.arguments, ARG_SIZE), array->shape.dim, MAX_AXES);
    if (!shape_is_sane(&array->shape) ||
        value_ints(value_at(call.arguments, ARG_STRIDE), array->strides, MAX_AXES) != array->shape.ndim ||
        !value_int(value_at(call.arguments, ARG_OFFSET), &offset) ||
        !checked_mul(offset, dtype_size(call.dtype), &array->skip) || !array_span(array, &span))
        return fail_file(err, EINVAL, name_of(save), "a tensor has an impossible shape, stride or offset");
    if (find_storage(save, call.id, array, err) < 0)
        return -1;
    if (span == 0)
        array->skip = 0;
    if (!range_fits(array->skip, span, min_u64(array->storage.most, MAX_TENSOR_BYTES)))
        return fail_file(err, EIO, name_of(save), "a tensor of shape %s reaches past its storage",
                         shape_text(&array->shape).text);
    for (int axis = 0; axis < array->shape.ndim; axis++) /* unused, and so unchecked */
        if (array->shape.dim[axis] == 1 || span == 0)
            array->strides[axis] = 0;
    if (save->packed.packing && array->storage.packing)
        return fail_file(err, EINVAL, name_of(save), "an item is compressed twice, which is not read");
    if (save->packed.packing && !array->lost) { /* the unpacked bytes will not stay, so point at the packed ones */
        array->skip += array->storage.window.offset - save->window.offset;
        array->storage = save->packed;
    }
    return 0;
}

void torchsave_write_tensor(struct buffer *out, enum dtype dtype, const struct shape *shape, size_t key)
{
    const char *class = DTYPES[dtype].storage;
    char name[24];
    int64_t strides[MAX_AXES];
    snprintf(name, sizeof name, "%zu", key);
    contiguous_strides(shape->dim, shape->ndim, strides);

    pickle_global(out, "torch._utils", class ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3");
    pickle_op(out, OP_MARK);
    pickle_op(out, OP_MARK);
    pickle_string(out, "storage");
    pickle_global(out, class ? "torch" : "torch.storage", class ? class : "UntypedStorage");
    pickle_string(out, name);
    pickle_string(out, "cpu");
    pickle_int(out, shape_count(shape) * (class ? 1 : (int64_t)dtype_size(dtype)));
    pickle_op(out, OP_TUPLE);
    pickle_op(out, OP_BINPERSID);
    pickle_int(out, 0);
    pickle_int_tuple(out, shape->dim, shape->ndim);
    pickle_int_tuple(out, strides, shape->ndim);
    pickle_op(out, OP_NEWFALSE);
    pickle_global(out, "collections", "OrderedDict");
    pickle_op(out, OP_EMPTY_TUPLE);
    pickle_op(out, OP_REDUCE);
    if (!class)
        pickle_global(out, "torch", dtype_name(dtype));
    pickle_op(out, OP_TUPLE);
    pickle_op(out, OP_REDUCE);
}
