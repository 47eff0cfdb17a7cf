#include "sharded.h"

#include <zlib.h>
#include <zstd.h>

#include "tensor/cast.h"

/* The elements that a piece holds. */
struct shard {
    struct box box;
    bool flat;
    int64_t first, count;
    uint32_t copy;
};

static void add_piece(struct sharded *s, const struct shard *shard, struct source source)
{
    struct piece *piece = tensor_add_piece(&s->tensor, &s->arena, &shard->box, source, s->ranks++);
    piece->copy = shard->copy;
    if (shard->flat) {
        piece->flat_start = shard->first;
        piece->flat_count = shard->count;
    }
}

/* Pieces are made in order of precedence, so the first to settle an element stands. Gives its value to fill in. */
static uint8_t *settle(struct sharded *s, const struct shard *shard, int64_t index, enum element_state state)
{
    size_t place = (size_t)plain_place(&s->tensor.shape, &shard->box, shard->first + index);
    if (s->states[place] != ELEMENT_ABSENT)
        return NULL;
    s->states[place] = (uint8_t)state;
    return s->values + place * dtype_size(s->tensor.dtype);
}

static struct window append(struct sharded *s, const void *bytes, size_t length)
{
    struct window window = {s->file, (uint64_t)s->file->stamp.size + random_below(8), length};
    scratch_write(s->file, window.offset, bytes, length);
    return window;
}

static struct window append_packed(struct sharded *s, enum packing packing, uint8_t *bytes, size_t length)
{
    if (packing == PACKING_NONE)
        return append(s, bytes, length);
    size_t room = 2 * length + 1024, used;
    uint8_t *packed = xmalloc(room);
    if (packing == PACKING_ZSTD) {
        used = ZSTD_compress(packed, room, bytes, length, 1);
        CHECK(!ZSTD_isError(used));
    } else {
        z_stream stream = {.next_in = bytes, .avail_in = (uInt)length, .next_out = packed, .avail_out = (uInt)room};
        CHECK(deflateInit2(&stream, 1, Z_DEFLATED, -9, 1, Z_DEFAULT_STRATEGY) == Z_OK);
        CHECK(deflate(&stream, Z_FINISH) == Z_STREAM_END);
        used = stream.total_out;
        deflateEnd(&stream);
    }
    struct window window = append(s, packed, used);
    free(packed);
    return window;
}

/* Permuted, padded and zero strides. Returns how many elements they span. */
static int64_t random_strides(const struct box *box, int64_t *strides)
{
    int order[MAX_AXES];
    for (int axis = 0; axis < box->ndim; axis++)
        order[axis] = box->ndim - 1 - axis;
    if (one_in(2))
        random_shuffle(order, (size_t)box->ndim, sizeof *order);
    int64_t stride = one_in(8) ? 2 : 1, span = 1;
    for (int i = 0; i < box->ndim; i++) {
        int axis = order[i];
        strides[axis] = one_in(8) ? 0 : stride;
        span += max_i64(box->size[axis] - 1, 0) * strides[axis];
        if (strides[axis])
            stride = stride * box->size[axis] + (one_in(3) ? random_between(1, 5) : 0);
        if (stride * volume(box->size, box->ndim) < 4096 && one_in(30))
            stride += 5000; /* a gap too wide to be read across */
    }
    return span;
}

static unsigned random_fixes(enum dtype dtype)
{
    enum dtype_class class = DTYPES[dtype].class;
    bool has_sign = class == CLASS_SIGNED || class == CLASS_COMPLEX || (class == CLASS_FLOAT && dtype_size(dtype) > 1);
    return (unsigned)random_bits() & (has_sign ? FIX_SWAP | FIX_CONJUGATE | FIX_NEGATE : FIX_SWAP);
}

static void apply_fixes(uint8_t *element, enum dtype dtype, unsigned fixes)
{
    size_t size = dtype_size(dtype_part(dtype));
    for (uint8_t *part = element; part < element + dtype_size(dtype); part += size) {
        uint8_t stored[8];
        memcpy(stored, part, size);
        for (size_t i = 0; fixes & FIX_SWAP && i < size; i++)
            part[i] = stored[size - 1 - i];
        if (fixes & FIX_CONJUGATE && part > element)
            part[size - 1] ^= 0x80;
        if (fixes & FIX_NEGATE && DTYPES[dtype].class == CLASS_SIGNED)
            memcpy(part, &(uint64_t){~load_le(part, size) + 1}, size);
        else if (fixes & FIX_NEGATE)
            part[size - 1] ^= 0x80;
    }
}

static void add_window(struct sharded *s, const struct shard *shard)
{
    enum dtype dtype = s->tensor.dtype;
    struct source source = {.kind = SOURCE_WINDOW, .skip = one_in(2) ? random_below(20) : 0};
    int64_t span = shard->count, strides[MAX_AXES] = {0}, coordinates[MAX_AXES] = {0};
    if (!shard->flat && one_in(2)) {
        span = random_strides(&shard->box, strides);
        source.strides = arena_copy(&s->arena, strides, (size_t)shard->box.ndim * sizeof *strides);
    }
    source.fixes = (uint8_t)(one_in(8) ? random_fixes(dtype) : 0);
    if (!s->recipe.plain && one_in(20))
        source.packing = one_in(2) ? PACKING_ZSTD : PACKING_DEFLATE;
    size_t size = dtype_size(dtype), length = source.skip + (size_t)span * size;
    uint8_t *stored = xmalloc(length);
    random_fill(stored, length);
    source.window = append_packed(s, source.packing, stored, length);
    source.most = source.packing ? length : 0;
    add_piece(s, shard, source);

    for (int64_t i = 0; i < shard->count; i++) {
        uint8_t *value = settle(s, shard, i, ELEMENT_READABLE);
        int64_t from = source.strides ? 0 : i;
        if (!value)
            continue;
        if (source.strides)
            plain_coordinates(&shard->box, i, coordinates);
        for (int axis = 0; source.strides && axis < shard->box.ndim; axis++)
            from += coordinates[axis] * strides[axis];
        memcpy(value, stored + source.skip + (size_t)from * size, size);
        if (source.fixes)
            apply_fixes(value, dtype, source.fixes);
    }
    free(stored);
}

static void add_item(struct sharded *s, const struct shard *shard)
{
    struct shape shape = shape_of(shard->box.size, shard->box.ndim);
    struct buffer saved = {0};
    size_t size = dtype_size(s->tensor.dtype);
    uint8_t *stored = xmalloc((size_t)shard->count * size), *value;
    random_fill(stored, (size_t)shard->count * size);
    write_torch_save(&saved, s->tensor.dtype, &shape, stored);
    struct source source = {.kind = SOURCE_ITEM, .packing = one_in(4) ? PACKING_ZSTD : PACKING_NONE};
    source.window = append_packed(s, source.packing, (uint8_t *)saved.data, saved.length);
    source.most = saved.length;
    add_piece(s, shard, source);
    for (int64_t i = 0; i < shard->count; i++)
        if ((value = settle(s, shard, i, ELEMENT_READABLE)))
            memcpy(value, stored + (size_t)i * size, size);
    free(stored);
    buffer_free(&saved);
}

static void add_constant(struct sharded *s, const struct shard *shard)
{
    uint8_t constant[16] = {0}, *value;
    if (one_in(2))
        random_fill(constant, sizeof constant);
    add_piece(s, shard, source_of_constant(constant, s->tensor.dtype));
    for (int64_t i = 0; i < shard->count; i++)
        if ((value = settle(s, shard, i, ELEMENT_READABLE)))
            memcpy(value, constant, dtype_size(s->tensor.dtype));
}

static void add_from_other(struct sharded *s, const struct shard *shard)
{
    size_t size = dtype_size(s->tensor.dtype), count = (size_t)shape_count(&s->tensor.shape);
    if (!s->other_values) {
        struct box whole = box_whole(&s->tensor.shape);
        tensor_init(&s->other, cast_is_target(s->tensor.dtype) ? DT_BFLOAT16 : s->tensor.dtype, &s->tensor.shape);
        size_t length = count * dtype_size(s->other.dtype);
        uint8_t *stored = arena_alloc(&s->arena, length, 1);
        random_fill(stored, length);
        tensor_add_piece(&s->other, &s->arena, &whole, (struct source){.window = append(s, stored, length)}, 0);
        s->other_values = arena_alloc(&s->arena, count, size);
        cast(s->other_values, s->tensor.dtype, stored, s->other.dtype, count);
    }
    add_piece(s, shard, (struct source){.kind = SOURCE_TENSOR, .tensor = &s->other});
    for (int64_t i = 0; i < shard->count; i++) {
        uint8_t *value = settle(s, shard, i, ELEMENT_READABLE);
        if (value)
            memcpy(value, s->other_values + (value - s->values), size);
    }
}

static void add_lost(struct sharded *s, const struct shard *shard)
{
    struct source source = {.window = {s->file, 0, (uint64_t)shard->count * dtype_size(s->tensor.dtype)}};
    size_t accident = random_below(s->recipe.replicas ? 2 : 4); /* the survey sees only the first two */
    if (accident == 0)
        source.kind = SOURCE_LOST;
    else if (accident == 1)
        source.window.file = s->missing;
    else if (accident == 2)
        source.window.offset = 64 * GiB; /* past the end of the file */
    else
        source.window.length = 0;
    source.final = !s->recipe.replicas && one_in(4);
    add_piece(s, shard, source);
    for (int64_t i = 0; source.final && i < shard->count; i++)
        (void)settle(s, shard, i, ELEMENT_BLOCKED);
}

static void add_shard(struct sharded *s, const struct shard *shard)
{
    if (s->recipe.losses && one_in(10))
        return;
    for (int64_t left = s->recipe.replicas ? random_between(1, 3) : 1; left > 0; left--) {
        size_t kind = s->recipe.plain ? SIZE_MAX : random_below(12);
        if (s->recipe.losses && one_in(6))
            add_lost(s, shard);
        else if (kind == 0)
            add_constant(s, shard);
        else if (kind == 1 && !s->recipe.stored)
            add_from_other(s, shard);
        else if (kind == 2 && !shard->flat)
            add_item(s, shard);
        else
            add_window(s, shard);
    }
}

static void cut(struct sharded *s, const struct box *box, int depth, uint32_t copy)
{
    int64_t count = volume(box->size, box->ndim);
    if (box->ndim && depth > 0 && !one_in(5)) {
        size_t axis = random_below((size_t)box->ndim);
        struct box low = *box, high = *box;
        low.size[axis] = one_in(2) ? box->size[axis] / 2 : random_between(0, box->size[axis]);
        high.start[axis] += low.size[axis];
        high.size[axis] -= low.size[axis];
        cut(s, &low, depth - 1, copy);
        cut(s, &high, depth - 1, copy);
    } else if (one_in(4)) {
        for (int64_t first = 0, left = random_between(1, 4); left > 0; left--) {
            int64_t length = left == 1 ? count - first : random_between(0, count - first);
            add_shard(s, &(struct shard){*box, true, first, length, copy});
            first += length;
        }
    } else {
        add_shard(s, &(struct shard){*box, false, 0, count, copy});
    }
}

void sharded_make(struct sharded *s, const struct recipe *recipe)
{
    size_t count = (size_t)shape_count(&recipe->shape);
    struct box whole = box_whole(&recipe->shape);
    *s = (struct sharded){.recipe = *recipe, .file = scratch_file(NULL, 0), .missing = scratch_file(NULL, 0)};
    file_condemn(s->missing, "is missing");
    s->values = xcalloc(count, dtype_size(recipe->dtype));
    s->states = xcalloc(count, 1);
    tensor_init(&s->tensor, recipe->dtype, &recipe->shape);
    for (uint32_t copy = 0; copy < recipe->copies; copy++)
        cut(s, &whole, recipe->depth, copy);
    random_shuffle(s->tensor.pieces.at, s->tensor.pieces.count, sizeof(struct piece));
}

void sharded_free(struct sharded *s)
{
    tensor_release(&s->tensor);
    tensor_release(&s->other);
    scratch_free(s->file);
    scratch_free(s->missing);
    free(s->values);
    free(s->states);
    arena_free(&s->arena);
}
