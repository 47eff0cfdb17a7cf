/* Sums and products of randomly sharded tensors, against loops over plain arrays; and their kernels, bit for bit. */
#include <math.h>

#include "sharded.h"
#include "tensor/cast.h"
#include "tensor/derive.h"
#include "tensor/gather.h"
#include "tensor/kernels.h"

enum { MOST_TERMS = 9 };

static const enum dtype FLOATS[] = {DT_FLOAT64, DT_FLOAT32, DT_FLOAT16, DT_BFLOAT16, DT_E4M3FN};

static double value_at_index(const void *values, enum dtype dtype, int64_t index)
{
    double value;
    cast_to_doubles(&value, (const char *)values + (size_t)index * dtype_size(dtype), dtype, 1);
    return value;
}

static void *read_whole(struct arena *arena, struct tensor *tensor)
{
    struct box whole = box_whole(&tensor->shape);
    char *values = (char *)arena_alloc(arena, tensor_bytes(tensor) + 1, 1) + 1; /* It need not be aligned. */
    CHECK_OK(gather_box(tensor, &whole, values, &last_error));
    return values;
}

static void check_same(double got, double wanted)
{
    if (isnan(wanted) ? !isnan(got) : got != wanted || signbit(got) != signbit(wanted))
        FAIL("got %a, and not %a", got, wanted);
}

/* Reads a matrix whole, and then transposed and with a step, which fills an array that has gaps. */
static void check_matrix(struct arena *arena, struct tensor *matrix, const void *wanted)
{
    int64_t rows = matrix->shape.dim[0], columns = matrix->shape.dim[1], step = random_between(1, 3);
    int64_t first = random_between(0, columns - 1), taken = divide_up(columns - first, step);
    enum dtype dtype = matrix->dtype;
    const void *got = read_whole(arena, matrix);
    for (int64_t i = 0; i < rows * columns; i++)
        check_same(value_at_index(got, dtype, i), value_at_index(wanted, dtype, i));
    got = read_whole(arena, tensor_permute(arena, tensor_slice(arena, matrix, 1, first, taken, step), (int[]){1, 0}));
    for (int64_t i = 0; i < taken * rows; i++)
        check_same(value_at_index(got, dtype, i),
                   value_at_index(wanted, dtype, i % rows * columns + first + i / rows * step));
}

static void make_input(struct sharded *input, int64_t rows, int64_t columns, enum dtype dtype)
{
    sharded_make(input, &(struct recipe){.shape = {2, {rows, columns}}, .dtype = dtype, .depth = 2, .copies = 1});
}

static void sums_are_rounded_once(void)
{
    static struct sharded inputs[MOST_TERMS];
    for (int round = 0; round < 60; round++) {
        struct arena arena = {0};
        struct tensor *terms[MOST_TERMS];
        double weights[MOST_TERMS], divisor = 0;
        size_t count = (size_t)random_between(1, MOST_TERMS);
        int64_t rows = round < 3 ? 150 : random_between(1, 20), columns = round < 3 ? 301 : random_between(1, 70);
        enum dtype dtype = RANDOM_OF(FLOATS);
        check_case("round %d: %zu terms as %s", round, count, dtype_name(dtype));
        for (size_t i = 0; i < count; i++) {
            make_input(&inputs[i], rows, columns, RANDOM_OF(FLOATS));
            terms[i] = &inputs[i].tensor;
            divisor += weights[i] = (double)random_between(1, 50) / 7;
        }
        char *wanted = arena_alloc(&arena, (size_t)(rows * columns), dtype_size(dtype));
        for (int64_t at = 0; at < rows * columns; at++) {
            double sum = -0.0;
            for (size_t i = 0; i < count; i++)
                sum += weights[i] * value_at_index(inputs[i].values, terms[i]->dtype, at);
            cast_from_double(wanted + (size_t)at * dtype_size(dtype), dtype, sum / divisor);
        }
        struct sum_rule rule = {.weights = weights, .divisor = divisor};
        check_matrix(&arena, tensor_recast(&arena, tensor_sum(&arena, terms, count, rule, DT_FLOAT16), dtype), wanted);
        for (size_t i = 0; i < count; i++)
            sharded_free(&inputs[i]);
        arena_free(&arena);
    }
}

static struct tensor *sum_of_two(struct arena *arena, float a, float b, struct sum_rule rule, enum dtype dtype)
{
    struct shape shape = {1, {21}};
    struct tensor *terms[] = {tensor_constant(arena, DT_FLOAT32, &shape, &a),
                              tensor_constant(arena, DT_FLOAT32, &shape, &b)};
    rule.weights = (double[]){1, 1};
    rule.divisor = 1;
    return tensor_sum(arena, terms, 2, rule, dtype);
}

/* The sum is just above the middle of two bfloat16 values, and as a float32 it is exactly there. */
static void a_sum_can_round_as_torch_adds(void)
{
    struct arena arena = {0};
    for (int twice = 0; twice < 2; twice++) {
        struct sum_rule rule = {.through_float32 = twice};
        const void *got = read_whole(&arena, sum_of_two(&arena, 1 + 0x1p-8F, 0x1p-40F, rule, DT_BFLOAT16));
        for (int64_t i = 0; i < 21; i++)
            check_same(value_at_index(got, DT_BFLOAT16, i), twice ? 1 : 1 + 0x1p-7);
    }
    arena_free(&arena);
}

static void a_sum_can_refuse_nan_and_overflow(void)
{
    static const struct {
        float a, b;
        enum dtype dtype;
        bool fails;
    } cases[] = {{1, NAN, DT_FLOAT32, true},
                 {INFINITY, 1, DT_FLOAT64, true},
                 {40000, 40000, DT_FLOAT16, true},
                 {40000, 40000, DT_BFLOAT16, false},
                 {-INFINITY, 1, DT_FLOAT32, false}};
    struct arena arena = {0};
    double out[21];
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct sum_rule rule = {.if_not_finite = "look"};
        struct tensor *sum = sum_of_two(&arena, cases[i].a, cases[i].b, rule, cases[i].dtype);
        struct box whole = box_whole(&sum->shape);
        check_case("case %zu", i);
        CHECK_INT(gather_box(sum, &whole, out, &last_error) < 0, cases[i].fails);
        CHECK(tensor_refuses_nan(tensor_slice(&arena, sum, 0, 1, 2, 1)));
        CHECK(!tensor_refuses_nan(tensor_cast(&arena, sum, DT_E5M2)));
    }
    arena_free(&arena);
}

/* Random bytes would hold a NaN in nearly every long row, so the matrix is a short run of small values, repeated. */
static struct tensor *random_matrix(struct arena *arena, int64_t rows, int64_t columns, float **values)
{
    enum { PERIOD = 97 };
    struct tensor *singles[PERIOD];
    size_t count = (size_t)(rows * columns), repeats = count / PERIOD + 1;
    *values = arena_alloc(arena, count + PERIOD, sizeof **values);
    for (size_t i = 0; i < count + PERIOD; i++) {
        (*values)[i] = i < PERIOD ? (float)random_between(-999, 999) / 77 : (*values)[i - PERIOD];
        if (i < PERIOD)
            singles[i] = tensor_constant(arena, DT_FLOAT32, &(struct shape){1, {1}}, &(*values)[i]);
    }
    struct tensor *run = tensor_concat(arena, singles, PERIOD, 0), **runs = arena_alloc(arena, repeats, sizeof *runs);
    for (size_t i = 0; i < repeats; i++)
        runs[i] = run;
    struct tensor *flat = tensor_slice(arena, tensor_concat(arena, runs, repeats, 0), 0, 0, rows * columns, 1);
    return tensor_reshape(arena, flat, &(struct shape){2, {rows, columns}});
}

static void products_equal_a_plain_loop(void)
{
    for (int round = 0; round < 40; round++) {
        struct arena arena = {0};
        /* In the first round, the factors are too large to be read at once. */
        int64_t rows = round ? random_between(1, 13) : 20, columns = round ? random_between(1, 90) : 19;
        int64_t rank = round ? random_between(1, 9) : 15000;
        check_case("round %d", round);
        float *a, *b;
        struct tensor *left = random_matrix(&arena, rows, rank, &a), *right = random_matrix(&arena, rank, columns, &b);
        float *wanted = arena_alloc(&arena, (size_t)(rows * columns), sizeof *wanted);
        for (int64_t at = 0; at < rows * columns; at++) {
            for (int64_t k = 0; k < rank; k++)
                wanted[at] = fmaf(a[at / columns * rank + k], b[k * columns + at % columns], wanted[at]);
            wanted[at] *= 0.3F;
        }
        check_matrix(&arena, tensor_product(&arena, left, right, 0.3F), wanted);
        arena_free(&arena);
    }
}

static void a_gap_in_any_input_shows(void)
{
    struct arena arena = {0};
    struct shape shape = {2, {4, 4}};
    struct tensor empty;
    tensor_init(&empty, DT_FLOAT32, &shape);
    struct tensor *ones = tensor_constant(&arena, DT_FLOAT32, &shape, &(float){1});
    struct sum_rule rule = {.weights = (double[]){1, 1}, .divisor = 2};
    struct tensor *made[] = {tensor_sum(&arena, (struct tensor *[]){ones, &empty}, 2, rule, DT_FLOAT32),
                             tensor_product(&arena, ones, &empty, 1), tensor_product(&arena, &empty, ones, 1)};
    struct box whole = box_whole(&shape);
    float out[16];
    for (size_t i = 0; i < COUNT_OF(made); i++)
        CHECK(tensor_check(made[i], &last_error) < 0 && gather_box(made[i], &whole, out, &last_error) < 0);
    tensor_release(&empty);
    arena_free(&arena);
}

static void the_kernels_agree(void)
{
    enum { COUNT = 203 };
    const struct kernels *sets[] = {best_kernels(), &PORTABLE_KERNELS};
    for (int round = 0; round < 300; round++) {
        float values[COUNT], narrow[2][COUNT];
        double sums[2][COUNT], weight = (double)random_between(1, 99) / 13;
        bool all_less[2];
        random_fill(values, sizeof values);
        for (size_t i = 0; round % 3 == 0 && i < COUNT; i++)
            values[i] = (float)random_between(-999, 60) / 9;
        for (int set = 0; set < 2; set++) {
            sets[set]->add_weighted(sums[set], values, weight, COUNT, true);
            sets[set]->add_weighted(sums[set], values + 1, 3, COUNT - 1, false);
            all_less[set] = sets[set]->divide(narrow[set], sums[set], 3, COUNT, round % 2, 15);
        }
        CHECK_INT(all_less[0], all_less[1]);
        for (size_t i = 0; i < COUNT; i++)
            check_same(narrow[0][i], narrow[1][i]);
    }
}

const struct test TESTS[] = {
    TEST(sums_are_rounded_once),
    TEST(a_sum_can_round_as_torch_adds),
    TEST(a_sum_can_refuse_nan_and_overflow),
    TEST(products_equal_a_plain_loop),
    TEST(a_gap_in_any_input_shows),
    TEST(the_kernels_agree),
    {NULL},
};
