#include "index/records.h"

#include <assert.h>
#include <xxhash.h>
#include <zstd.h>

#include "base/checked.h"
#include "codec/pickle_build.h"

/* To keep one more field of the model in the index, add it here as F(member). */
// clang-format off
#define PROVENANCE_FIELDS(F) \
    F(traits.format) F(traits.world_size) F(traits.ranks) F(traits.not_dense_weight) F(traits.not_dense_state) \
    F(traits.lost_weights) F(traits.lost_states) F(traits.order_known) F(traits.shares_step) \
    F(traits.counts_in_ints) F(traits.assets_in_parent) F(traits.named_by) F(traits.weights_in_order) \
    F(traits.trained_key) F(traits.is_pytree) F(weights.folder) F(weights.steps) F(module_metadata) F(file_metadata)
#define OPTIMIZER_FIELDS(F) \
    F(container.folder) F(container.steps) F(keys) F(groups) F(by_id)
#define KEY_FIELDS(F) \
    F(folder) F(key) F(steps) F(path) F(bytes.window.file) F(bytes.window.offset) F(bytes.window.length) \
    F(bytes.packing) F(bytes.most) F(rank)
#define GROUP_FIELDS(F) \
    F(options) F(tensor_options) F(optimizer)
#define PARAM_FIELDS(F) \
    F(fqn) F(group) F(position) F(is_listed) F(optimizer) F(saved_name)
#define DETAILS_FIELDS(F) \
    F(number) F(former_fqn) F(former_optim_fqn) F(cut.axis) F(cut.parts) F(cut.sizes) F(cut.is_padded) \
    F(nested_states) F(extra_state)
#define ENTRY_FIELDS(F) \
    F(path) F(role) F(number) F(fqn) F(state) F(tensor) F(value) F(named_by) F(saved_key) F(tied_to) F(is_master) \
    F(is_number) F(topic) F(has_flat_key) F(former_path) F(is_unlisted) F(shards)
// clang-format on

struct field {
    enum { FIELD_NUMBER, FIELD_TEXT, FIELD_VALUE, FIELD_TENSOR, FIELD_FILE } type;
    size_t offset, size;
};

struct record_kind {
    size_t size;
    const char *names;
    const struct field *fields; /* ends with one of size 0 */
};

// clang-format off
#define MEMBER(member) (((RECORD *)NULL)->member)
#define AS_FIELD(member) \
    {_Generic(MEMBER(member), const char *: FIELD_TEXT, struct value: FIELD_VALUE, struct tensor *: FIELD_TENSOR, \
              struct file *: FIELD_FILE, default: FIELD_NUMBER), \
     offsetof(RECORD, member), sizeof(__typeof__(MEMBER(member)))},
#define AS_NAME(member) #member " "
#define KIND_OF(FIELDS) {sizeof(RECORD), FIELDS(AS_NAME), (const struct field[]){FIELDS(AS_FIELD) {0}}}

static const struct record_kind KINDS[] = {
#define RECORD struct provenance
    [SECTION_PROVENANCE] = KIND_OF(PROVENANCE_FIELDS),
#undef RECORD
#define RECORD struct saved_optimizer
    [SECTION_OPTIMIZERS] = KIND_OF(OPTIMIZER_FIELDS),
#undef RECORD
#define RECORD struct flat_key
    [SECTION_KEYS] = KIND_OF(KEY_FIELDS),
#undef RECORD
#define RECORD struct param_group
    [SECTION_GROUPS] = KIND_OF(GROUP_FIELDS),
#undef RECORD
#define RECORD struct param
    [SECTION_PARAMS] = KIND_OF(PARAM_FIELDS),
#undef RECORD
#define RECORD struct param_details
    [SECTION_DETAILS] = KIND_OF(DETAILS_FIELDS),
#undef RECORD
#define RECORD struct entry
    [SECTION_ENTRIES] = KIND_OF(ENTRY_FIELDS),
};
// clang-format on

uint64_t records_layout(void)
{
    uint64_t sum = SECTION_COUNT;
    for (size_t i = 0; i < COUNT_OF(KINDS); i++)
        sum = XXH3_64bits_withSeed(KINDS[i].names, strlen(KINDS[i].names), sum);
    return sum;
}

/* A number takes seven bits a byte, lowest first. Its sign is the lowest bit, so that all small ones are short. */
static void put_number(struct buffer *out, int64_t number)
{
    uint64_t rest = number < 0 ? ~((uint64_t)number << 1) : (uint64_t)number << 1;
    for (; rest >= 0x80; rest >>= 7)
        buffer_char(out, (char)(rest | 0x80));
    buffer_char(out, (char)rest);
}

static int64_t take_number(const char **at)
{
    uint64_t number = 0;
    for (unsigned shift = 0;; shift += 7) {
        uint8_t byte = (uint8_t)(*at)[0];
        ++*at;
        number |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return (int64_t)(number & 1 ? ~(number >> 1) : number >> 1);
    }
}

void record_writer_init(struct record_writer *writer)
{
    *writer = (struct record_writer){.values.heap = pickle_new(), .key_values.heap = pickle_new()};
}

static void note_place(struct record_writer *writer, const char *text, size_t place)
{
    map_put(&writer->text_places, text, (void *)(place + 1)); /* NOLINT(performance-no-int-to-ptr) */
}

/* The last component of a path is usually a parameter's name too, which then needs no bytes of its own. */
static int64_t place_of_text(struct record_writer *writer, const char *text)
{
    struct buffer *texts = &writer->sections[SECTION_TEXTS];
    int64_t place = text ? (intptr_t)map_get(&writer->text_places, text) - 1 : NONE;
    if (!text || place != NONE)
        return place;
    size_t start = texts->length;
    const char *last = text_last(text, '/');
    buffer_add(texts, text, strlen(text) + 1);
    note_place(writer, text, start);
    if (last != text)
        note_place(writer, last, start + (size_t)(last - text));
    return (int64_t)start;
}

/* A field is stored as its difference from the same field of the record before, which compresses to almost nothing. */
void record_write(struct record_writer *writer, enum section section, const void *record, int64_t tensor_id)
{
    struct copier *values = section == SECTION_KEYS ? &writer->key_values : &writer->values;
    int64_t *last = writer->last[section];
    for (const struct field *field = KINDS[section].fields; field->size; field++, last++) {
        assert(last < writer->last[section] + MOST_FIELDS);
        const void *member = (const char *)record + field->offset;
        const struct file *file = field->type == FIELD_FILE ? *(struct file *const *)member : NULL;
        int64_t number = field->type == FIELD_TEXT     ? place_of_text(writer, *(const char *const *)member)
                         : field->type == FIELD_VALUE  ? copier_copy(values, *(const struct value *)member).ref
                         : field->type == FIELD_TENSOR ? tensor_id
                         : field->type == FIELD_FILE   ? (file ? (int64_t)file->number : NONE)
                                                       : load_le_signed(member, field->size);
        put_number(&writer->sections[section], (int64_t)((uint64_t)number - (uint64_t)*last));
        *last = number;
    }
    writer->counts[section]++;
}

void record_write_tensor(struct record_writer *writer, const struct tensor *tensor, uint64_t checksum)
{
    struct buffer *out = &writer->sections[SECTION_TENSORS];
    put_number(out, place_of_text(writer, dtype_name(tensor->dtype)));
    put_number(out, tensor->shape.ndim);
    for (int axis = 0; axis < tensor->shape.ndim; axis++)
        put_number(out, tensor->shape.dim[axis]);
    put_number(out, tensor->damaged);
    put_number(out, (int64_t)checksum);
    writer->counts[SECTION_TENSORS]++;
}

static void move_heap(struct copier *values, struct buffer *out)
{
    size_t length;
    const void *bytes = pickle_heap_bytes(values->heap, &length);
    buffer_add(out, bytes, length);
    copier_free(values);
    pickle_free(values->heap);
}

void record_writer_store(struct record_writer *writer, struct database *db)
{
    enum { QUICKEST_LEVEL = 1 };
    map_free(&writer->text_places);
    move_heap(&writer->values, &writer->sections[SECTION_VALUES]);
    move_heap(&writer->key_values, &writer->sections[SECTION_KEY_VALUES]);
    for (int64_t section = 0; section < SECTION_COUNT; section++) {
        struct buffer *plain = &writer->sections[section];
        size_t most = ZSTD_compressBound(plain->length);
        char *packed = xmalloc(most);
        size_t length = ZSTD_compress(packed, most, plain->data, plain->length, QUICKEST_LEVEL);
        if (ZSTD_isError(length))
            out_of_memory();
        database_run(db, "INSERT INTO sections VALUES(?,?,?)", "iib", section, (int64_t)writer->counts[section], packed,
                     length);
        free(packed);
        buffer_free(plain);
    }
}

size_t section_length(const struct packed_section *packed)
{
    return (size_t)ZSTD_getFrameContentSize(packed->bytes.data, packed->bytes.length);
}

/* A context is kept for the next section, since making one asks the processor for its features, and a virtual machine
 * takes longer to answer that than to unpack a small section. */
void section_unpack(const struct packed_section *packed, char *bytes)
{
    static _Atomic(ZSTD_DCtx *) spare;
    size_t length = section_length(packed);
    if (!length)
        return;
    ZSTD_DCtx *context = atomic_exchange(&spare, NULL);
    context = context ? context : ZSTD_createDCtx();
    bool failed =
        !context || ZSTD_isError(ZSTD_decompressDCtx(context, bytes, length, packed->bytes.data, packed->bytes.length));
    ZSTD_freeDCtx(atomic_exchange(&spare, context));
    if (failed)
        out_of_memory();
}

static char *section_bytes(const struct packed_section *packed)
{
    char *bytes = xmalloc(section_length(packed));
    section_unpack(packed, bytes);
    return bytes;
}

struct pickle *section_heap(const struct packed_section *packed)
{
    char *bytes = section_bytes(packed);
    struct pickle *heap = pickle_from_heap_bytes(bytes, section_length(packed));
    free(bytes);
    return heap;
}

void tensors_read(const char *bytes, const char *texts, struct piece_loader *loader, struct stored_tensor *tensors,
                  size_t count)
{
    const char *at = bytes, *last_name = NULL;
    for (struct stored_tensor *stored = tensors; stored < tensors + count; stored++) {
        struct tensor *tensor = &stored->tensor;
        const char *name = texts + take_number(&at);
        tensor->dtype = name == last_name ? stored[-1].tensor.dtype : dtype_from_torch(name);
        last_name = name;
        tensor->shape.ndim = (int)take_number(&at);
        for (int axis = 0; axis < tensor->shape.ndim; axis++)
            tensor->shape.dim[axis] = take_number(&at);
        atomic_init(&tensor->damaged, take_number(&at));
        stored->checksum = (uint64_t)take_number(&at);
        tensor->loader = loader;
    }
}

static void set_field(const struct field *field, int64_t number, const struct record_targets *targets, void *member)
{
    if (field->type == FIELD_TEXT)
        *(const char **)member = number == NONE ? NULL : targets->texts + number;
    else if (field->type == FIELD_VALUE)
        *(struct value *)member = (struct value){targets->values, (uint32_t)number};
    else if (field->type == FIELD_TENSOR)
        *(struct tensor **)member = number ? &targets->tensors[number - 1].tensor : NULL;
    else if (field->type == FIELD_FILE)
        *(struct file **)member = number == NONE ? NULL : targets->files->files.at[number];
    else if (number)
        memcpy(member, &number, field->size);
}

void *section_records(enum section section, const struct packed_section *packed, const struct record_targets *targets)
{
    const struct record_kind *kind = &KINDS[section];
    char *records = xcalloc_resident(packed->count, kind->size), *bytes = section_bytes(packed);
    const char *at = bytes;
    uint64_t numbers[MOST_FIELDS] = {0};
    for (char *record = records; record < records + packed->count * kind->size; record += kind->size) {
        uint64_t *number = numbers;
        for (const struct field *field = kind->fields; field->size; field++, number++) {
            *number += (uint64_t)take_number(&at);
            set_field(field, (int64_t)*number, targets, record + field->offset);
        }
    }
    free(bytes);
    return records;
}
