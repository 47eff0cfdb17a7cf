/* Random byte ranges of random regions of randomly cut tensors, against a plain array. */
#include <unistd.h>

#include "sharded.h"
#include "tensor/cast.h"
#include "tensor/gather.h"
#include "tensor/region.h"

/* A property that met only one outcome has shown little. */
static struct {
    int served, refused;
} reads;

static enum dtype random_cast(enum dtype from)
{
    static const enum dtype floats[] = {DT_FLOAT64, DT_FLOAT32, DT_FLOAT16, DT_BFLOAT16, DT_E4M3FN, DT_E5M2};
    static const enum dtype complexes[] = {DT_COMPLEX128, DT_COMPLEX64, DT_COMPLEX32};
    if (one_in(3) && dtype_is_float(from))
        return RANDOM_OF(floats);
    return one_in(3) && DTYPES[from].class == CLASS_COMPLEX ? RANDOM_OF(complexes) : from;
}

/* The region's elements that are not padding, picked one by one. */
static uint8_t *expected_bytes(const struct sharded *s, const struct region *region, const struct box *box,
                               enum dtype as, size_t real, bool *readable)
{
    size_t size = dtype_size(s->tensor.dtype);
    uint8_t *stored = xcalloc(real, size), *rounded = xcalloc(real, dtype_size(region->dtype));
    uint8_t *expected = xcalloc((size_t)region_count(region), dtype_size(as));
    for (size_t i = 0; i < real; i++) {
        size_t place = (size_t)plain_place(&s->tensor.shape, box, region->flat_start + (int64_t)i);
        memcpy(stored + i * size, s->values + place * size, size);
        readable[i] = s->states[place] == ELEMENT_READABLE;
    }
    cast(rounded, region->dtype, stored, s->tensor.dtype, real);
    cast(expected, as, rounded, region->dtype, real);
    free(stored);
    free(rounded);
    return expected;
}

static void check_region(const struct sharded *s, const struct region *region, const struct box *box, enum dtype as)
{
    int64_t in_box = volume(box->size, box->ndim), count = region->flat ? region->flat_count : in_box;
    size_t real = (size_t)max_i64(min_i64(count, in_box - region->flat_start), 0);
    size_t size = dtype_size(as), total = (size_t)count * size;
    CHECK_INT(region_count(region), count);
    CHECK_INT(region_real_count(region), real);
    CHECK_INT(region_bytes(region), (size_t)count * dtype_size(region->dtype));

    bool *readable = xcalloc(real, sizeof *readable);
    uint8_t *expected = expected_bytes(s, region, box, as, real, readable);
    for (int turn = 0; turn < 5; turn++) {
        size_t offset = turn ? random_below(total + 1) : 0, left = total - offset;
        size_t length = turn ? random_below((one_in(2) ? left : min_u64(left, 40)) + 1) : total;
        bool possible = true;
        for (size_t i = offset / size; length && i < real && i * size < offset + length; i++)
            possible &= readable[i];
        /* Exactly as long as the read, so that a sanitizer sees any stray write; and not always aligned. */
        size_t shift = random_below(2);
        uint8_t *got = memset(xmalloc(shift + length), 0xa5, shift + length);
        int rc = region_read(region, as, offset, length, got + shift, &last_error);
        if (possible) {
            CHECK_OK(rc);
            CHECK_BYTES(got + shift, expected + offset, length);
            reads.served++;
        } else {
            CHECK(rc < 0 && last_error.code == EIO && s->tensor.damaged);
            reads.refused++;
        }
        free(got);
    }
    free(expected);
    free(readable);
}

static void check_regions(struct sharded *s, int count)
{
    for (int turn = 0; turn < count; turn++) {
        struct region region = region_whole(&s->tensor);
        struct box box = turn ? random_box(&s->tensor.shape) : box_whole(&s->tensor.shape);
        if (turn) {
            region.start = box.start;
            region.size = box.size;
        }
        if (one_in(3)) { /* it may end, or even start, in the padding */
            int64_t in_box = volume(box.size, box.ndim);
            region.flat = true;
            region.flat_start = random_between(0, in_box + 1);
            region.flat_count = random_between(0, in_box + 4 - region.flat_start);
        }
        region.dtype = random_cast(region.dtype);
        check_region(s, &region, &box, random_cast(region.dtype));
    }
}

static void make(struct sharded *s, int number, struct recipe recipe)
{
    check_case("%d: %s %s", number, dtype_name(recipe.dtype), shape_text(&recipe.shape).text);
    sharded_make(s, &recipe);
}

static struct recipe small_recipe(void)
{
    struct recipe recipe = {.dtype = random_dtype(), .copies = 1};
    recipe.shape = random_shape(6);
    recipe.depth = (int)random_between(0, 4);
    return recipe;
}

static void sound_tensors_read_as_the_reference(void)
{
    for (int number = 0; number < 1200; number++) {
        struct sharded s;
        make(&s, number, small_recipe());
        check_regions(&s, 4);
        CHECK(!s.tensor.damaged);
        sharded_free(&s);
    }
}

static void losses_fail_just_the_reads_that_no_copy_can_serve(void)
{
    reads.served = reads.refused = 0;
    for (int number = 0; number < 1000; number++) {
        struct sharded s;
        struct recipe recipe = small_recipe();
        recipe.copies = (uint32_t)random_between(1, 3);
        recipe.losses = true;
        make(&s, number, recipe);
        check_regions(&s, 4);
        sharded_free(&s);
    }
    CHECK(reads.served > 1000 && reads.refused > 1000);
}

static void the_lowest_sound_replica_is_read(void)
{
    for (int number = 0; number < 600; number++) {
        struct sharded s;
        struct problems problems;
        struct recipe recipe = small_recipe();
        recipe.replicas = recipe.losses = true;
        make(&s, number, recipe);
        problems_init(&problems);
        tensor_survey(&s.tensor, "tensor", &problems);
        bool has_gap = memchr(s.states, ELEMENT_ABSENT, (size_t)shape_count(&recipe.shape));
        CHECK_INT(s.tensor.damaged, has_gap);
        CHECK_INT(problems_count(&problems), has_gap);
        check_regions(&s, 3);
        problems_free(&problems);
        sharded_free(&s);
    }
}

/* Runs long enough for vectored reads, more of them than one call takes, and spans past the scratch buffer. */
static void large_tensors_read_as_the_reference(void)
{
    static const struct recipe recipes[] = {
        {{2, {300, 300}}, DT_COMPLEX128}, {{3, {20, 15, 260}}, DT_COMPLEX128}, {{2, {270, 520}}, DT_FLOAT64},
        {{2, {50, 2100}}, DT_FLOAT32},    {{2, {5000, 20}}, DT_FLOAT32},       {{3, {5, 7, 4200}}, DT_BFLOAT16},
        {{1, {70000}}, DT_FLOAT64},       {{5, {3, 4, 5, 6, 130}}, DT_INT64},
    };
    for (int number = 0; number < 64; number++) {
        struct sharded s;
        struct recipe recipe = recipes[(size_t)number % COUNT_OF(recipes)];
        recipe.depth = (int)random_between(1, 2);
        recipe.plain = true;
        recipe.losses = one_in(8);
        recipe.copies = recipe.losses ? 2 : 1;
        make(&s, number, recipe);
        check_regions(&s, 3);
        sharded_free(&s);
    }
}

/* The random cuts reach this only by luck: rows of a shard scattered by several vectored reads, over two axes. */
static void column_shards_are_scattered_in_place(void)
{
    enum { PLANES = 3, ROWS = 100, COLUMNS = 512, SHARD = PLANES * ROWS * COLUMNS };
    struct shape shape = {3, {PLANES, 2 * ROWS, 2 * COLUMNS}};
    struct box whole = box_whole(&shape);
    struct arena arena = {0};
    struct tensor tensor;
    struct file *file = scratch_file(NULL, 0);
    int32_t *numbers = arena_alloc(&arena, (size_t)4 * SHARD, sizeof *numbers);
    tensor_init(&tensor, DT_INT32, &shape);
    for (int rank = 0; rank < 4; rank++) {
        struct box box = {3, {0, rank / 2 * ROWS, rank % 2 * COLUMNS}, {PLANES, ROWS, COLUMNS}};
        struct window window = {file, (uint64_t)file->stamp.size, SHARD * sizeof *numbers};
        for (int i = 0; i < SHARD; i++)
            numbers[i] = (int32_t)plain_place(&shape, &box, i);
        scratch_write(file, window.offset, numbers, window.length);
        tensor_add_piece(&tensor, &arena, &box, (struct source){.window = window}, rank);
    }
    CHECK_OK(gather_box(&tensor, &whole, numbers, &last_error));
    for (int i = 0; i < 4 * SHARD; i++)
        CHECK_INT(numbers[i], i);
    tensor_release(&tensor);
    scratch_free(file);
    arena_free(&arena);
}

/* Padded rows take a read each, so the failure comes in the middle of a transfer. */
static void a_file_that_shrinks_or_goes_gives_eio(void)
{
    static const int64_t strides[] = {8192, 1};
    for (int deleted = 0; deleted < 2; deleted++) {
        char path[] = "/tmp/ckptfs-unit-XXXXXX", got[8 * 300];
        int fd = mkstemp(path);
        CHECK(fd >= 0 && ftruncate(fd, 8 * strides[0]) == 0);
        struct file *file = file_new(NULL, path);
        struct shape shape = {2, {8, 300}};
        struct box whole = box_whole(&shape);
        struct arena arena = {0};
        struct tensor tensor;
        tensor_init(&tensor, DT_UINT8, &shape);
        tensor_add_piece(&tensor, &arena, &whole, (struct source){.window = window_whole(file), .strides = strides}, 0);
        CHECK((deleted ? unlink(path) : ftruncate(fd, 2 * strides[0])) == 0);
        int rc = gather_box(&tensor, &whole, got, &last_error);
        unlink(path);
        CHECK(rc < 0 && last_error.code == EIO && strstr(last_error.text, path));
        tensor_release(&tensor);
        file_free(file);
        arena_free(&arena);
        close(fd);
    }
}

static int read_whole(void *context, size_t index, size_t worker, struct error *err)
{
    (void)index;
    (void)worker;
    struct sharded *s = context;
    struct box whole = box_whole(&s->tensor.shape);
    uint8_t *got = xmalloc(tensor_bytes(&s->tensor));
    int rc = gather_box(&s->tensor, &whole, got, err);
    if (rc == 0)
        CHECK_BYTES(got, s->values, tensor_bytes(&s->tensor));
    free(got);
    return rc;
}

/* The first read builds the layout, opens items and unpacks windows. */
static void first_reads_may_race(void)
{
    for (int number = 0; number < 60; number++) {
        struct sharded s;
        make(&s, number, (struct recipe){{2, {24, 24}}, DT_FLOAT32, .depth = 5, .copies = 1});
        CHECK_OK(parallel_for(4, 4, read_whole, &s, &last_error));
        sharded_free(&s);
    }
}

const struct test TESTS[] = {
    TEST(sound_tensors_read_as_the_reference),
    TEST(losses_fail_just_the_reads_that_no_copy_can_serve),
    TEST(the_lowest_sound_replica_is_read),
    TEST(large_tensors_read_as_the_reference),
    TEST(column_shards_are_scattered_in_place),
    TEST(a_file_that_shrinks_or_goes_gives_eio),
    TEST(first_reads_may_race),
    {NULL},
};
