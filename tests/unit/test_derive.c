/* Random compositions of derived tensors over randomly sharded inputs, against arrays computed element by element. */
#include <assert.h>

#include "sharded.h"
#include "tensor/cast.h"
#include "tensor/derive.h"
#include "tensor/layout.h"
#include "tensor/region.h"
#include "tensor/resolve.h"

enum { MOST_INPUTS = 256 };

/* A tensor beside what it must read as. */
struct sample {
    struct tensor *tensor;
    uint8_t *values;
    bool *readable;
};

struct maker {
    struct arena arena;
    struct sharded inputs[MOST_INPUTS];
    size_t input_count;
    bool losses;    /* Some pieces of the inputs are absent or cannot be read. */
    bool computes;  /* Casts and scales may occur. */
    bool keeps_all; /* No slice occurs. */
    bool plain;     /* The inputs are uncompressed windows. */
};

static struct {
    int served, refused;
} reads;

static const enum dtype FLOATS[] = {DT_FLOAT64, DT_FLOAT32, DT_FLOAT16, DT_BFLOAT16, DT_E4M3FN, DT_E5M2};

static struct sample make(struct maker *maker, enum dtype dtype, const struct shape *shape, int depth);

static struct sample blank(struct maker *maker, struct tensor *tensor, const struct shape *shape)
{
    CHECK(shape_equal(&tensor->shape, shape));
    size_t count = (size_t)shape_count(shape);
    return (struct sample){
        .tensor = tensor,
        .values = arena_alloc(&maker->arena, count, dtype_size(tensor->dtype)),
        .readable = arena_alloc(&maker->arena, count, sizeof(bool)),
    };
}

static void coordinates_of(const struct shape *shape, int64_t position, int64_t *coordinates)
{
    struct box whole = box_whole(shape);
    plain_coordinates(&whole, position, coordinates);
}

static size_t position_of(const struct shape *shape, const int64_t *coordinates)
{
    int64_t position = 0;
    for (int axis = 0; axis < shape->ndim; axis++)
        position = position * shape->dim[axis] + coordinates[axis];
    return (size_t)position;
}

static void copy_element(struct sample *to, int64_t position, const struct sample *from, const int64_t *coordinates)
{
    size_t size = dtype_size(to->tensor->dtype), source = position_of(&from->tensor->shape, coordinates);
    memcpy(to->values + (size_t)position * size, from->values + source * size, size);
    to->readable[position] = from->readable[source];
}

static struct sample make_stored(struct maker *maker, enum dtype dtype, const struct shape *shape)
{
    CHECK(maker->input_count < MOST_INPUTS);
    struct sharded *input = &maker->inputs[maker->input_count++];
    struct recipe recipe = {.shape = *shape, .dtype = dtype, .depth = (int)random_below(4), .plain = maker->plain};
    recipe.stored = !maker->computes;
    recipe.losses = maker->losses && one_in(2);
    recipe.copies = recipe.losses ? (uint32_t)random_between(1, 2) : 1;
    sharded_make(input, &recipe);
    struct sample sample = blank(maker, &input->tensor, shape);
    sample.values = input->values;
    for (int64_t i = 0; i < shape_count(shape); i++)
        sample.readable[i] = input->states[i] == ELEMENT_READABLE;
    return sample;
}

static struct sample make_constant(struct maker *maker, enum dtype dtype, const struct shape *shape)
{
    uint8_t element[MAX_ELEMENT_BYTES];
    random_fill(element, sizeof element);
    struct sample sample = blank(maker, tensor_constant(&maker->arena, dtype, shape, element), shape);
    for (size_t i = 0; i < (size_t)shape_count(shape); i++) {
        memcpy(sample.values + i * dtype_size(dtype), element, dtype_size(dtype));
        sample.readable[i] = true;
    }
    return sample;
}

static struct sample make_slice(struct maker *maker, enum dtype dtype, const struct shape *shape, int depth)
{
    int axis = (int)random_below((size_t)shape->ndim);
    int64_t start = random_between(0, 3), step = one_in(2) ? 1 : random_between(2, 3), count = shape->dim[axis];
    struct shape larger = *shape;
    larger.dim[axis] = start + max_i64((count - 1) * step + 1, 0) + random_between(0, 2);
    struct sample input = make(maker, dtype, &larger, depth);
    struct sample sample = blank(maker, tensor_slice(&maker->arena, input.tensor, axis, start, count, step), shape);
    for (int64_t i = 0, at[MAX_AXES]; i < shape_count(shape); i++) {
        coordinates_of(shape, i, at);
        at[axis] = start + at[axis] * step;
        copy_element(&sample, i, &input, at);
    }
    return sample;
}

static struct sample make_concat(struct maker *maker, enum dtype dtype, const struct shape *shape, int depth)
{
    int axis = (int)random_below((size_t)shape->ndim);
    struct sample inputs[3];
    struct tensor *tensors[COUNT_OF(inputs)];
    size_t count = 1 + random_below(COUNT_OF(inputs));
    assert(count > 0);
    int64_t left = shape->dim[axis];
    for (size_t k = 0; k < count; k++) {
        struct shape part = *shape;
        part.dim[axis] = k + 1 == count ? left : random_between(0, left);
        left -= part.dim[axis];
        inputs[k] = make(maker, dtype, &part, depth);
        tensors[k] = inputs[k].tensor;
    }
    struct sample sample = blank(maker, tensor_concat(&maker->arena, tensors, count, axis), shape);
    for (int64_t i = 0, at[MAX_AXES]; i < shape_count(shape); i++) {
        coordinates_of(shape, i, at);
        const struct sample *input = inputs;
        for (; input + 1 < inputs + count && at[axis] >= input->tensor->shape.dim[axis]; input++)
            at[axis] -= input->tensor->shape.dim[axis];
        copy_element(&sample, i, input, at);
    }
    return sample;
}

static struct sample make_permute(struct maker *maker, enum dtype dtype, const struct shape *shape, int depth)
{
    int axes[MAX_AXES];
    struct shape before = *shape;
    for (int axis = 0; axis < shape->ndim; axis++)
        axes[axis] = axis;
    random_shuffle(axes, (size_t)shape->ndim, sizeof *axes);
    for (int axis = 0; axis < shape->ndim; axis++)
        before.dim[axes[axis]] = shape->dim[axis];
    struct sample input = make(maker, dtype, &before, depth);
    struct sample sample = blank(maker, tensor_permute(&maker->arena, input.tensor, axes), shape);
    for (int64_t i = 0, at[MAX_AXES], from[MAX_AXES] = {0}; i < shape_count(shape); i++) {
        coordinates_of(shape, i, at);
        for (int axis = 0; axis < shape->ndim; axis++)
            from[axes[axis]] = at[axis];
        copy_element(&sample, i, &input, from);
    }
    return sample;
}

/* The prime factors are dealt out at random, so the two shapes need have no axis in common. */
static struct sample make_reshape(struct maker *maker, enum dtype dtype, const struct shape *shape, int depth)
{
    int64_t left = shape_count(shape);
    struct shape other = {.ndim = (int)random_between(left != 1, 4), .dim = {left != 0, 1, 1, 1}};
    for (int64_t factor = 2; left > 1; factor++)
        for (; left % factor == 0; left /= factor)
            other.dim[random_below((size_t)other.ndim)] *= factor;
    struct sample sample = make(maker, dtype, &other, depth);
    sample.tensor = tensor_reshape(&maker->arena, sample.tensor, shape);
    CHECK(shape_equal(&sample.tensor->shape, shape));
    return sample;
}

static struct sample make_cast(struct maker *maker, enum dtype dtype, const struct shape *shape, int depth)
{
    struct sample input = make(maker, RANDOM_OF(FLOATS), shape, depth);
    struct sample sample = blank(maker, tensor_cast(&maker->arena, input.tensor, dtype), shape);
    CHECK((sample.tensor == input.tensor) == (input.tensor->dtype == dtype));
    cast(sample.values, dtype, input.values, input.tensor->dtype, (size_t)shape_count(shape));
    sample.readable = input.readable;
    return sample;
}

/* Which of two NaNs a product keeps is the processor's choice, so the scales are finite. */
static struct sample make_scales(struct maker *maker, const struct shape *shape)
{
    size_t count = (size_t)shape_count(shape);
    struct box whole = box_whole(shape);
    struct sharded *input = &maker->inputs[maker->input_count];
    struct sample sample = make_stored(maker, one_in(2) ? DT_FLOAT32 : DT_BFLOAT16, shape);
    size_t size = dtype_size(input->tensor.dtype);
    for (size_t i = 0; i < count; i++) {
        cast_from_double(sample.values + i * size, input->tensor.dtype, (double)random_between(1, 9999) / 777);
        sample.readable[i] = true;
    }
    struct window window = {.file = input->file, .offset = (uint64_t)input->file->stamp.size, .length = count * size};
    scratch_write(input->file, window.offset, sample.values, window.length);
    input->tensor.pieces.count = 0;
    tensor_add_piece(&input->tensor, &input->arena, &whole, (struct source){.window = window}, 0);
    return sample;
}

static struct sample make_scaled(struct maker *maker, enum dtype dtype, const struct shape *shape, int depth)
{
    static const enum dtype code_dtypes[] = {DT_E4M3FN, DT_E5M2, DT_INT8, DT_UINT8, DT_INT16, DT_FLOAT64};
    int64_t block[MAX_AXES];
    struct shape blocks = *shape;
    for (int axis = 0; axis < shape->ndim; axis++) {
        block[axis] = one_in(4) ? 1 : random_between(1, shape->dim[axis] + 1);
        blocks.dim[axis] = divide_up(shape->dim[axis], block[axis]);
    }
    struct sample codes = make(maker, RANDOM_OF(code_dtypes), shape, depth), scales = make_scales(maker, &blocks);
    struct sample sample = blank(maker, tensor_scaled(&maker->arena, codes.tensor, scales.tensor, block, dtype), shape);
    for (int64_t i = 0, at[MAX_AXES]; i < shape_count(shape); i++) {
        coordinates_of(shape, i, at);
        for (int axis = 0; axis < shape->ndim; axis++)
            at[axis] /= block[axis];
        double code, scale;
        cast_to_doubles(&code, codes.values + (size_t)i * dtype_size(codes.tensor->dtype), codes.tensor->dtype, 1);
        cast_to_doubles(&scale, scales.values + position_of(&blocks, at) * dtype_size(scales.tensor->dtype),
                        scales.tensor->dtype, 1);
        float product = (float)code * (float)scale;
        cast(sample.values + (size_t)i * dtype_size(dtype), dtype, &product, DT_FLOAT32, 1);
    }
    sample.readable = codes.readable;
    return sample;
}

static struct sample make(struct maker *maker, enum dtype dtype, const struct shape *shape, int depth)
{
    if (depth == 0)
        return one_in(12) ? make_constant(maker, dtype, shape) : make_stored(maker, dtype, shape);
    if (maker->computes && cast_is_target(dtype) && one_in(3))
        return (one_in(3) ? make_scaled : make_cast)(maker, dtype, shape, depth - 1);
    if (shape->ndim == 0 || one_in(3))
        return make_reshape(maker, dtype, shape, depth - 1);
    return (!maker->keeps_all && one_in(3) ? make_slice
            : one_in(2)                    ? make_concat
                                           : make_permute)(maker, dtype, shape, depth - 1);
}

static void maker_free(struct maker *maker)
{
    for (size_t i = 0; i < maker->input_count; i++)
        sharded_free(&maker->inputs[i]);
    arena_free(&maker->arena);
}

static void check_range(const struct sample *sample, const struct box *box, bool all_of_it)
{
    struct region region = region_whole(sample->tensor);
    region.start = box->start;
    region.size = box->size;
    size_t size = dtype_size(region.dtype), total = region_bytes(&region);
    size_t offset = all_of_it ? 0 : random_below(total + 1),
           length = all_of_it ? total : random_below(total - offset + 1);
    uint8_t *expected = xmalloc(total);
    bool possible = true;
    for (size_t i = offset / size; length && i * size < offset + length; i++) {
        size_t position = (size_t)plain_place(&sample->tensor->shape, box, (int64_t)i);
        memcpy(expected + i * size, sample->values + position * size, size);
        possible &= sample->readable[position];
    }
    /* The buffer is exactly as long as the read, so that a sanitizer sees a stray write, and not always aligned. */
    size_t shift = random_below(2);
    uint8_t *got = memset(xmalloc(shift + length), 0xa5, shift + length);
    int rc = region_read(&region, region.dtype, offset, length, got + shift, &last_error);
    if (possible) {
        CHECK_OK(rc);
        CHECK_BYTES(got + shift, expected + offset, length);
        reads.served++;
    } else {
        CHECK(rc < 0 && last_error.code == EIO && tensor_is_damaged(sample->tensor));
        reads.refused++;
    }
    free(got);
    free(expected);
}

static void check_reads(const struct sample *sample, int count)
{
    for (int turn = 0; turn < count; turn++) {
        struct box box = turn ? random_box(&sample->tensor->shape) : box_whole(&sample->tensor->shape);
        check_range(sample, &box, true);
        check_range(sample, &box, false);
    }
}

static struct sample make_small(struct maker *maker, int number)
{
    struct shape shape = random_shape(6);
    enum dtype dtype = one_in(2) ? RANDOM_OF(FLOATS) : random_dtype();
    check_case("%d: %s %s", number, dtype_name(dtype), shape_text(&shape).text);
    return make(maker, dtype, &shape, (int)random_between(1, 5));
}

static void compositions_read_as_the_reference(void)
{
    for (int number = 0; number < 1500; number++) {
        struct maker maker = {.computes = true};
        struct sample sample = make_small(&maker, number);
        CHECK_OK(tensor_check(sample.tensor, &last_error));
        check_reads(&sample, 4);
        CHECK(!tensor_is_damaged(sample.tensor));
        maker_free(&maker);
    }
}

static void losses_fail_just_the_reads_that_need_them(void)
{
    reads.served = reads.refused = 0;
    for (int number = 0; number < 1000; number++) {
        struct maker maker = {.losses = true, .computes = true};
        struct sample sample = make_small(&maker, number);
        if (!memchr(sample.readable, false, (size_t)shape_count(&sample.tensor->shape)))
            CHECK_OK(tensor_check(sample.tensor, &last_error));
        check_reads(&sample, 4);
        maker_free(&maker);
    }
    CHECK(reads.served > 1000 && reads.refused > 500);
}

/* These take several blocks of a cast. */
static void large_compositions_read_as_the_reference(void)
{
    static const struct shape shapes[] = {{2, {384, 200}}, {3, {2, 3, 36000}}, {1, {90000}}, {4, {6, 16, 2, 400}}};
    for (int number = 0; number < 32; number++) {
        struct maker maker = {.computes = true, .plain = true};
        check_case("%d", number);
        struct sample sample = make(&maker, RANDOM_OF(FLOATS), &shapes[(size_t)number % COUNT_OF(shapes)], 3);
        check_reads(&sample, 2);
        maker_free(&maker);
    }
}

/* Counts the elements of the pieces of one rank and copy. */
static int64_t held_by(const struct tensor *tensor, const struct piece *like, uint32_t copy)
{
    int64_t count = 0;
    vec_each (piece, &tensor->pieces)
        if (piece_file(piece) == piece_file(like) && piece->rank == like->rank && piece->copy == copy)
            count += piece_count(piece, tensor->shape.ndim);
    return count;
}

static void never_overlap(void *unused, struct piece *a, struct piece *b)
{
    (void)unused;
    FAIL("the pieces of ranks %d and %d overlap", a->rank, b->rank);
}

static void resolved_pieces_read_as_the_reference(void)
{
    reads.served = reads.refused = 0;
    for (int number = 0; number < 1500; number++) {
        struct maker maker = {.losses = one_in(2)};
        struct sample sample = make_small(&maker, number);
        struct tensor stored;
        tensor_init(&stored, sample.tensor->dtype, &sample.tensor->shape);
        CHECK_OK(tensor_resolve(&stored, &maker.arena, sample.tensor, &(struct destination){0}, SIZE_MAX, &last_error));
        layout_find_overlaps(&stored, never_overlap, NULL);
        CHECK_INT(tensor_check(&stored, &last_error), tensor_check(sample.tensor, &last_error));
        sample.tensor = &stored;
        check_reads(&sample, 3);
        tensor_release(&stored);
        maker_free(&maker);
    }
    CHECK(reads.served > 1000 && reads.refused > 300);
}

/* Without a slice nothing is dropped, so every piece, lost or a replica, must come through with its rank and file. */
static void resolving_keeps_replicas_and_lost_shards(void)
{
    enum { COPY = 5 };
    for (int number = 0; number < 500; number++) {
        struct maker maker = {.losses = true, .keeps_all = true};
        struct sample sample = make_small(&maker, number);
        struct tensor stored;
        tensor_init(&stored, sample.tensor->dtype, &sample.tensor->shape);
        CHECK_OK(tensor_resolve(&stored, &maker.arena, sample.tensor, &(struct destination){.copy = COPY}, SIZE_MAX,
                                &last_error));
        for (const struct sharded *input = maker.inputs; input < maker.inputs + maker.input_count; input++)
            vec_each (piece, &input->tensor.pieces)
                if (piece_file(piece))
                    CHECK_INT(held_by(&stored, piece, COPY + piece->copy), held_by(&input->tensor, piece, piece->copy));
        tensor_release(&stored);
        maker_free(&maker);
    }
}

static void resolving_refuses_computed_elements_and_too_many_pieces(void)
{
    struct arena arena = {0};
    struct tensor stored, *half = tensor_constant(&arena, DT_FLOAT32, &(struct shape){1, {2}}, &(float){1});
    struct tensor *whole = tensor_concat(&arena, (struct tensor *[]){half, half}, 2, 0);
    struct tensor *rounded = tensor_cast(&arena, tensor_cast(&arena, whole, DT_FLOAT16), DT_FLOAT32);
    tensor_init(&stored, DT_FLOAT32, &whole->shape);
    CHECK(tensor_resolve(&stored, &arena, rounded, &(struct destination){0}, 2, &last_error) < 0);
    CHECK_INT(last_error.code, EINVAL);
    CHECK(tensor_resolve(&stored, &arena, whole, &(struct destination){0}, 1, &last_error) < 0);
    CHECK_INT(last_error.code, PAST_LIMIT);
    tensor_release(&stored);
    arena_free(&arena);
}

static void the_check_names_the_lost_file_under_any_derivation(void)
{
    struct arena arena = {0};
    struct shape shape = {.ndim = 2, .dim = {2, 2}}, flat = {.ndim = 1, .dim = {8}};
    struct box whole = box_whole(&shape);
    struct file *file = scratch_file(NULL, 0);
    struct tensor lost;
    tensor_init(&lost, DT_FLOAT32, &shape);
    tensor_add_piece(&lost, &arena, &whole, (struct source){.kind = SOURCE_LOST, .window.file = file}, 3);
    struct tensor *sound = tensor_constant(&arena, DT_FLOAT32, &shape, &(float){1});
    struct tensor *joined = tensor_concat(&arena, (struct tensor *[]){sound, &lost}, 2, 1);
    struct tensor *line = tensor_reshape(&arena, tensor_cast(&arena, joined, DT_BFLOAT16), &flat);
    struct tensor *failing[] = {
        line,
        tensor_slice(&arena, line, 0, 2, 2, 4),
        tensor_permute(&arena, joined, (int[]){1, 0}),
        tensor_scaled(&arena, sound, &lost, (int64_t[]){1, 1}, DT_FLOAT16),
        tensor_scaled(&arena, &lost, sound, (int64_t[]){1, 1}, DT_FLOAT16),
    };
    for (size_t i = 0; i < COUNT_OF(failing); i++)
        CHECK(tensor_check(failing[i], &last_error) < 0 && strstr(last_error.text, file->name));
    CHECK_OK(tensor_check(tensor_slice(&arena, line, 0, 1, 2, 4), &last_error));
    tensor_release(&lost);
    scratch_free(file);
    arena_free(&arena);
}

const struct test TESTS[] = {
    TEST(compositions_read_as_the_reference),
    TEST(losses_fail_just_the_reads_that_need_them),
    TEST(large_compositions_read_as_the_reference),
    TEST(resolved_pieces_read_as_the_reference),
    TEST(resolving_keeps_replicas_and_lost_shards),
    TEST(resolving_refuses_computed_elements_and_too_many_pieces),
    TEST(the_check_names_the_lost_file_under_any_derivation),
    {NULL},
};
