/*   zip:     <folder>/data.pkl, <folder>/data/<key>..., <folder>/byteorder
 *   legacy:  five pickles (magic, version, system, the object, the storage keys), then for each key a count and bytes
 *
 * In both, a tensor is a call of _rebuild_tensor_v2(storage, offset, size, stride, ...), and a storage is the
 * persistent id ('storage', class, key, device, count). Before release 0.4, a tensor was an object with those
 * arguments as its state, and a storage's id could end in (key, offset, count) to make it a view of that storage. */
#include "codec/torchsave.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>

#include "base/checked.h"
#include "base/text.h"
#include "codec/ndarray.h"
#include "codec/pickle_write.h"
#include "codec/sniff.h"
#include "codec/torch_tar.h"

enum { ID_CLASS = 1, ID_KEY, ID_DEVICE, ID_COUNT, ID_VIEW };
enum { ARG_STORAGE, ARG_OFFSET, ARG_SIZE, ARG_STRIDE, ARG_AFTER_HOOKS = 6 };
enum { MOST_WRAPPERS = 8 };

/* These calls take the tensor itself as their first argument. */
static const char *const PARAMETER_CALLS[] = {"torch._utils._rebuild_parameter",
                                              "torch._utils._rebuild_parameter_with_state",
                                              "torch.nn.parameter.Parameter", "torch.autograd.variable.Variable"};

/* These subclasses only change how a tensor computes or travels: one attribute holds its exact values. */
static const struct {
    const char *pattern, *attribute;
} TRANSPARENT[] = {
    {"*.WeightWith*Float8CastTensor", "_tensor"},      {"torchao.*.*TrainingWeightWrapper*Tensor", "_data"},
    {"torchao.*.ScaledGroupedMMTensor", "_data"},      {"torchao.*.Int8MixedPrecisionTrainingLinearWeight", "_data"},
    {"torchao.*.BitNetTrainingLinearWeight", "_data"}, {"torch.distributed.*.AsyncCollectiveTensor", "elem"},
};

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
    if (packed.packing && entry->size > MAX_UNPACKED_OTHER)
        return fail_file(err, PAST_LIMIT, name_of(save), "its pickle unpacks past the limit of %" PRIu64 " MiB",
                         MAX_UNPACKED_OTHER / MiB);
    save->packed_pickle = packed;
    return unpack_acquire(&packed, plain, err);
}

static int open_zip(struct torchsave *save, bool salvage, struct error *err)
{
    if (zip_open(&save->zip, save->window, err) < 0) {
        if (!salvage || err->code == PAST_LIMIT)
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
    save->plain_pickle = plain;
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
        if (number == OBJECT)
            save->plain_pickle = rest;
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

static int open_content(struct torchsave *save, enum content content, bool salvage, struct error *err)
{
    if (content == CONTENT_ZIP)
        return open_zip(save, salvage, err);
    if (content == CONTENT_LEGACY_TORCH)
        return open_legacy(save, salvage, err);
    if (content != CONTENT_PICKLE)
        return fail_file(err, EINVAL, name_of(save), "what lies at byte %" PRIu64 " was not written by torch.save",
                         save->window.offset);
    save->plain_pickle = save->window;
    save->pickle = pickle_parse(save->window, err);
    return save->pickle ? 0 : -1;
}

static int open_members(struct torchsave *save, const struct tar *tar, bool salvage, struct error *err)
{
    if (torch_tar_is_oldest(tar)) {
        save->plain_pickle = tar_find(tar, "pickle")->window;
        return torch_tar_read_oldest(save, tar, err);
    }
    if (torch_tar_find_checkpoint(tar, name_of(save), &save->window, err) < 0)
        return -1;
    return open_content(save, sniff_content(save->window), salvage, err);
}

static int open_tar(struct torchsave *save, bool salvage, struct error *err)
{
    struct tar tar;
    int rc = tar_open(&tar, save->window, err) < 0 ? -1 : open_members(save, &tar, salvage, err);
    tar_close(&tar);
    return rc;
}

int torchsave_open(struct torchsave *save, struct packed bytes, bool salvage, struct error *err)
{
    *save = (struct torchsave){.packed = bytes};
    if (unpack_acquire(&bytes, &save->window, err) < 0)
        return -1;
    struct window window = save->window;
    enum content content = sniff_content(window);
    int rc = content == CONTENT_TAR && !bytes.packing ? open_tar(save, salvage, err)
                                                      : open_content(save, content, salvage, err);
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
    map_free(&save->tar_tensors);
    map_free(&save->scripted);
    arena_free(&save->arena);
    *save = (struct torchsave){0};
}

static bool is_subclass(struct value value)
{
    return value_is_a(value, "_rebuild_from_type_v2") || value_is_a(value, "_rebuild_from_type");
}

/* Returns an absent value if this one wraps nothing. */
static struct value wrapped_by(struct value value)
{
    struct value arguments = value_arguments(value), state = value_state(value);
    const char *class = value_class(value);
    if (!text_after(class, "torch."))
        return (struct value){0};
    /* Before release 0.4, the tensor was the first of five items of a parameter's state. */
    for (size_t i = 0; i < COUNT_OF(PARAMETER_CALLS); i++)
        if (text_is(class, PARAMETER_CALLS[i]))
            return value_at(value_is_sequence(state) && value_length(state) == 5 ? state : arguments, 0);
    class = is_subclass(value) ? value_global(value_at(arguments, 1)) : NULL;
    for (size_t i = 0; class && i < COUNT_OF(TRANSPARENT); i++)
        if (fnmatch(TRANSPARENT[i].pattern, class, 0) == 0)
            return state_field(value_at(arguments, 3), TRANSPARENT[i].attribute);
    return (struct value){0};
}

struct value torchsave_unwrap(struct value value, struct value *subclass)
{
    struct value inner;
    for (int depth = 0; depth < MOST_WRAPPERS && value_is_set(inner = wrapped_by(value)); depth++)
        value = inner;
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
    if (!version && text_after(function, "torch.") && text_has_suffix(function, "Tensor") &&
        value_length(arguments) == 0) {
        version = "";
        call->arguments = value_state(value);
    }
    call->id = value_arguments(value_at(call->arguments, ARG_STORAGE));
    bool names_dtype = text_is(version, "_v3");
    call->dtype = names_dtype ? torchsave_dtype(value_at(call->arguments, ARG_AFTER_HOOKS)) : storage_dtype(call->id);
    call->flags = value_at(call->arguments, ARG_AFTER_HOOKS + (size_t)names_dtype);
    return (version || text_is(function, "torch._utils._rebuild_qtensor")) && call->dtype &&
           value_kind(value_at(call->arguments, ARG_STORAGE)) == VALUE_PERSISTENT;
}

/* In the oldest format, a tensor is a persistent id that is a number. Returns NULL for any other value. */
static const char *tar_key(struct value value)
{
    int64_t number;
    const char *key = value_kind(value) == VALUE_PERSISTENT ? value_string(value_arguments(value)) : NULL;
    return key && text_to_count(key, &number) ? key : NULL;
}

/* Until release 2.4, a tensor on an XLA device was saved as a NumPy array and a dtype. */
static bool is_from_numpy(struct value value)
{
    return value_is_a(value, "_rebuild_device_tensor_from_numpy") && ndarray_is(value_at(value_arguments(value), 0));
}

bool torchsave_is_array(struct value value)
{
    struct tensor_call call;
    value = torchsave_unwrap(value, NULL);
    return find_call(value, &call) || tar_key(value) || is_from_numpy(value);
}

bool torchsave_ndarray(const struct torchsave *save, struct value value, struct array *array)
{
    if (!save->packed.packing)
        return ndarray_locate(value, save->packed_pickle, save->plain_pickle, array);
    if (save->packed_pickle.packing || !ndarray_locate(value, save->packed, save->window, array))
        return false;
    array->skip += save->plain_pickle.offset - save->window.offset;
    return true;
}

/* NumPy has no bfloat16, so those values were widened to float32, and each is the upper half of one. */
static bool convert_from_numpy(struct array *array, enum dtype dtype)
{
    if (dtype == DT_BFLOAT16 && array->dtype == DT_FLOAT32 && !array->fixes) {
        array->dtype = dtype;
        array->skip += shape_count(&array->shape) ? dtype_size(dtype) : 0;
        for (int axis = 0; axis < array->shape.ndim; axis++)
            array->strides[axis] *= 2;
    }
    return array->dtype == dtype;
}

/* Narrows a legacy storage to the view that an id ends in, if it has one. */
static bool take_view(const struct legacy_storage *storage, struct value view, struct window *window)
{
    uint64_t start, length;
    *window = storage->window;
    return !value_is_set(view) || (checked_mul(value_int_or(value_at(view, 1), -1), storage->element_size, &start) &&
                                   checked_mul(value_int_or(value_at(view, 2), -1), storage->element_size, &length) &&
                                   window_part(storage->window, start, length, window));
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
    struct window window;
    if (legacy && legacy->present && take_view(legacy, value_at(id, ID_VIEW), &window)) {
        array->storage = (struct packed){.window = window, .most = window.length};
        return 0;
    }
    array->lost = true;
    array->storage = (struct packed){{save->packed.window.file, 0, 0}, PACKING_NONE, MAX_TENSOR_BYTES};
    return save->damage ? 0 : fail_file(err, EIO, name_of(save), "a tensor's storage is not in the file");
}

static int refuse_geometry(const struct torchsave *save, struct error *err)
{
    return fail_file(err, EINVAL, name_of(save), "a tensor has an impossible shape, stride or offset");
}

static int read_call(struct torchsave *save, struct value value, struct array *array, struct error *err)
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
    array->shape.ndim = value_ints(value_at(call.arguments, ARG_SIZE), array->shape.dim, MAX_AXES);
    if (!shape_is_sane(&array->shape) ||
        value_ints(value_at(call.arguments, ARG_STRIDE), array->strides, MAX_AXES) != array->shape.ndim ||
        !value_int(value_at(call.arguments, ARG_OFFSET), &offset) ||
        !checked_mul(offset, dtype_size(call.dtype), &array->skip))
        return refuse_geometry(save, err);
    return find_storage(save, call.id, array, err);
}

int torchsave_array(struct torchsave *save, struct value value, struct array *array, struct error *err)
{
    value = torchsave_unwrap(value, NULL);
    if (is_from_numpy(value) || ndarray_is(value)) {
        struct value arguments = value_arguments(value);
        bool is_read = is_from_numpy(value) ? torchsave_ndarray(save, value_at(arguments, 0), array) &&
                                                  convert_from_numpy(array, torchsave_dtype(value_at(arguments, 1)))
                                            : torchsave_ndarray(save, value, array);
        return is_read ? 0 : fail_file(err, EINVAL, name_of(save), "holds a NumPy array in a form that is not read");
    }
    const struct array *listed = tar_key(value) ? map_get(&save->tar_tensors, tar_key(value)) : NULL;
    if (listed)
        *array = *listed;
    else if (read_call(save, value, array, err) < 0)
        return -1;
    uint64_t span;
    if (!shape_is_sane(&array->shape) || !array_span(array, &span))
        return refuse_geometry(save, err);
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
