/* Each set of kernels that this processor can run against the portable ones, bit for bit. */
#include <math.h>
#include <stdio.h>

#include "base/memory.h"
#include "check.h"
#include "tensor/kernels.h"

enum { CODES = 1 << 16, GUARD = 32 };

/* The set that is being compared. */
static const struct kernels *fast;

struct pair {
    const char *name;
    cast_kernel *fast, *portable;
    size_t in_size, out_size;
};

/* The first two widen, and the last two narrow. */
static struct pair pair_at(int index)
{
    const struct kernels *portable = &PORTABLE_KERNELS;
    const struct pair pairs[] = {
        {"bfloat16_to_float", fast->bfloat16_to_float, portable->bfloat16_to_float, 2, 4},
        {"half_to_float", fast->half_to_float, portable->half_to_float, 2, 4},
        {"float_to_bfloat16", fast->float_to_bfloat16, portable->float_to_bfloat16, 4, 2},
        {"float_to_half", fast->float_to_half, portable->float_to_half, 4, 2},
    };
    return pairs[index];
}

/* The bytes around the output are compared too, so that a stray write shows without a sanitizer. */
static void compare(struct pair pair, const void *in, size_t count, size_t shift)
{
    size_t length = shift + count * pair.out_size + GUARD;
    uint8_t *got = memset(xmalloc(length), 0xa5, length), *wanted = memset(xmalloc(length), 0xa5, length);
    pair.fast(got + shift, in, count);
    pair.portable(wanted + shift, in, count);
    if (memcmp(got, wanted, length) != 0)
        check_case("%s of %zu elements, %zu bytes in", pair.name, count, shift);
    CHECK_BYTES(got, wanted, length);
    free(got);
    free(wanted);
}

static void the_widest_set_is_used(void)
{
    CHECK(best_kernels() == (avx512_kernels() ? avx512_kernels()
                             : avx2_kernels() ? avx2_kernels()
                                              : &PORTABLE_KERNELS));
    if (!avx512_kernels())
        printf("this processor lacks %s, so those kernels are not compared\n",
               avx2_kernels() ? "AVX-512" : "AVX2 and AVX-512");
}

static void every_16_bit_input_widens_alike(void)
{
    static uint16_t codes[CODES];
    for (size_t i = 0; i < CODES; i++)
        codes[i] = (uint16_t)i;
    compare(pair_at(0), codes, CODES, 0);
    compare(pair_at(1), codes, CODES, 0);
}

/* Every high half, so every exponent, infinity and kind of NaN; with low halves at and beside each possible tie. */
static void edge_floats_narrow_alike(void)
{
    static uint32_t floats[CODES];
    for (uint32_t tie = 0; tie <= 0x10000; tie += 0x1000) {
        for (uint32_t beside = 0; beside < 3; beside++) {
            for (uint32_t i = 0; i < CODES; i++)
                floats[i] = (i << 16) + tie + beside - 1;
            compare(pair_at(2), floats, CODES, 0);
            compare(pair_at(3), floats, CODES, 0);
        }
    }
}

static void random_floats_narrow_alike(void)
{
    static uint32_t floats[CODES];
    for (int turn = 0; turn < 16; turn++) {
        random_fill(floats, sizeof floats);
        compare(pair_at(2), floats, CODES, 0);
        compare(pair_at(3), floats, CODES, 0);
    }
}

static void every_length_and_alignment_casts_alike(void)
{
    for (int index = 0; index < 4; index++) {
        struct pair pair = pair_at(index);
        for (size_t count = 0; count <= 49; count++) {
            for (size_t in_shift = 0; in_shift < 32; in_shift++) {
                size_t length = in_shift + count * pair.in_size;
                uint8_t *in = xmalloc(length);
                random_fill(in, length);
                for (size_t out_shift = 0; out_shift < 32; out_shift++)
                    compare(pair, in + in_shift, count, out_shift);
                free(in);
            }
        }
    }
}

static float random_finite(bool any_size)
{
    uint32_t bits = (uint32_t)random_bits();
    float number;
    memcpy(&number, &bits, sizeof number);
    if (one_in(8) || !isfinite(number))
        return bits & 1 ? 0.0F : -0.0F;
    return any_size ? number : (float)(int32_t)bits * 0x1p-31F;
}

static void sums_agree(void)
{
    float values[LANES + 64 * LANES];
    for (int number = 0; number < 2000; number++) {
        check_case("%d", number);
        struct lanes got = {.min = INFINITY, .max = -INFINITY}, wanted = got;
        for (int call = 0; call < 2; call++) { /* the second starts from what the first left */
            size_t count = LANES * random_below(65), shift = random_below(LANES);
            for (size_t i = 0; i < count; i++)
                values[shift + i] = random_finite(number % 2);
            fast->add_floats(&got, values + shift, count);
            PORTABLE_KERNELS.add_floats(&wanted, values + shift, count);
            CHECK_BYTES(&got, &wanted, offsetof(struct lanes, zeros) + sizeof got.zeros);
        }
    }
}

static void sums_of_pairs_agree(void)
{
    float a[100], b[100];
    for (int number = 0; number < 2000; number++) {
        check_case("%d", number);
        size_t count = random_below(COUNT_OF(a) + 1);
        double gaps = 0, updates = 0;
        for (size_t i = 0; i < count; i++) {
            a[i] = random_finite(false);
            b[i] = fabsf(random_finite(false));
            gaps += pow((double)a[i] - b[i], 2);
            updates += pow(a[i] / (sqrt((double)b[i]) + 0.125), 2);
        }
        double got[] = {fast->sum_squared_gaps(a, b, count), fast->sum_squared_updates(a, b, 0.125F, count)};
        double wanted[] = {PORTABLE_KERNELS.sum_squared_gaps(a, b, count),
                           PORTABLE_KERNELS.sum_squared_updates(a, b, 0.125F, count)};
        CHECK_BYTES(got, wanted, sizeof got);
        CHECK(fabs(got[0] - gaps) <= 1e-6 * gaps && fabs(got[1] - updates) <= 1e-6 * updates);
    }
}

/* -0 equals 0, so which of them is kept as an extreme depends on the order of the comparisons. */
static void extremes_agree_on_the_sign_of_zero(void)
{
    static const float choices[] = {0.0F, -0.0F, 1, 1};
    for (int number = 0; number < 1000; number++) {
        check_case("%d", number);
        struct lanes got = {.min = INFINITY, .max = -INFINITY}, wanted = got;
        float values[3 * LANES];
        for (size_t i = 0; i < COUNT_OF(values); i++)
            values[i] = RANDOM_OF(choices) * (number % 2 ? 1.0F : -1.0F);
        fast->add_floats(&got, values, COUNT_OF(values));
        PORTABLE_KERNELS.add_floats(&wanted, values, COUNT_OF(values));
        CHECK_BYTES(&got.min, &wanted.min, sizeof got.min);
        CHECK_BYTES(&got.max, &wanted.max, sizeof got.max);
    }
}

static void a_value_that_is_not_finite_spoils_a_sum(void)
{
    static const float spoilers[] = {NAN, INFINITY, -INFINITY};
    for (size_t turn = 0; turn < 200; turn++) {
        float values[4 * LANES] = {0};
        struct lanes lanes = {0};
        size_t at = random_below(COUNT_OF(values));
        values[at] = RANDOM_OF(spoilers);
        (turn % 2 ? fast : &PORTABLE_KERNELS)->add_floats(&lanes, values, COUNT_OF(values));
        CHECK(!isfinite(lanes.sum[at % LANES]) && !isfinite(lanes.squares[at % LANES]));
    }
}

/* Where the processor lacks a set, the portable one stands in, and is still checked against plain sums. */
static void compare_set(const struct kernels *set)
{
    fast = set ? set : &PORTABLE_KERNELS;
    every_16_bit_input_widens_alike();
    edge_floats_narrow_alike();
    random_floats_narrow_alike();
    every_length_and_alignment_casts_alike();
    sums_agree();
    sums_of_pairs_agree();
    a_value_that_is_not_finite_spoils_a_sum();
    extremes_agree_on_the_sign_of_zero();
}

static void avx2_gives_the_portable_bits(void)
{
    compare_set(avx2_kernels());
}

static void avx512_gives_the_portable_bits(void)
{
    compare_set(avx512_kernels());
}

const struct test TESTS[] = {
    TEST(the_widest_set_is_used),
    TEST(avx2_gives_the_portable_bits),
    TEST(avx512_gives_the_portable_bits),
    {NULL},
};
