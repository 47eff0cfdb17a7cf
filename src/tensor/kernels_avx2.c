#include "tensor/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#include <stdatomic.h>

#define AVX2 __attribute__((target("avx2,f16c,fma")))

AVX2 static void bfloat16_to_float(void *out, const void *in, size_t count)
{
    char *to = out;
    const char *from = in;
    for (; count >= 8; count -= 8, from += 16, to += 32)
        _mm256_storeu_si256((void *)to,
                            _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)), 16));
    PORTABLE_KERNELS.bfloat16_to_float(to, from, count);
}

AVX2 static inline __m256i round_to_bfloat16(const char *from)
{
    __m256 numbers = _mm256_loadu_ps((const void *)from);
    __m256i bits = _mm256_castps_si256(numbers);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd), 16);
    __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(numbers, numbers, _CMP_UNORD_Q));
    return _mm256_blendv_epi8(rounded, _mm256_set1_epi32(0x7fc0), is_nan);
}

AVX2 static void float_to_bfloat16(void *out, const void *in, size_t count)
{
    char *to = out;
    const char *from = in;
    for (; count >= 16; count -= 16, from += 64, to += 32) {
        __m256i interleaved = _mm256_packus_epi32(round_to_bfloat16(from), round_to_bfloat16(from + 32));
        _mm256_storeu_si256((void *)to, _mm256_permute4x64_epi64(interleaved, _MM_SHUFFLE(3, 1, 2, 0)));
    }
    PORTABLE_KERNELS.float_to_bfloat16(to, from, count);
}

AVX2 static void half_to_float(void *out, const void *in, size_t count)
{
    char *to = out;
    const char *from = in;
    for (; count >= 8; count -= 8, from += 16, to += 32)
        _mm256_storeu_ps((void *)to, _mm256_cvtph_ps(_mm_loadu_si128((const void *)from)));
    PORTABLE_KERNELS.half_to_float(to, from, count);
}

AVX2 static void float_to_half(void *out, const void *in, size_t count)
{
    char *to = out;
    const char *from = in;
    for (; count >= 8; count -= 8, from += 32, to += 16)
        _mm_storeu_si128((void *)to, _mm256_cvtps_ph(_mm256_loadu_ps((const void *)from), _MM_FROUND_TO_NEAREST_INT));
    PORTABLE_KERNELS.float_to_half(to, from, count);
}

/* The square of a float is exact as a double, so the fused multiply-add rounds just as the portable loop does. */
AVX2 static void add_floats(struct lanes *lanes, const float *values, size_t count)
{
    __m256d sum_low = _mm256_loadu_pd(lanes->sum), sum_high = _mm256_loadu_pd(lanes->sum + 4);
    __m256d squares_low = _mm256_loadu_pd(lanes->squares), squares_high = _mm256_loadu_pd(lanes->squares + 4);
    __m256 min = _mm256_set1_ps(lanes->min), max = _mm256_set1_ps(lanes->max);
    __m256i zeros = _mm256_setzero_si256();
    for (size_t i = 0; i < count; i += LANES) {
        __m256 eight = _mm256_loadu_ps(values + i);
        __m256d low = _mm256_cvtps_pd(_mm_loadu_ps(values + i)), high = _mm256_cvtps_pd(_mm_loadu_ps(values + i + 4));
        sum_low = _mm256_add_pd(sum_low, low);
        sum_high = _mm256_add_pd(sum_high, high);
        squares_low = _mm256_fmadd_pd(low, low, squares_low);
        squares_high = _mm256_fmadd_pd(high, high, squares_high);
        min = _mm256_min_ps(eight, min);
        max = _mm256_max_ps(eight, max);
        zeros = _mm256_sub_epi32(zeros, _mm256_castps_si256(_mm256_cmp_ps(eight, _mm256_setzero_ps(), _CMP_EQ_OQ)));
    }
    _mm256_storeu_pd(lanes->sum, sum_low);
    _mm256_storeu_pd(lanes->sum + 4, sum_high);
    _mm256_storeu_pd(lanes->squares, squares_low);
    _mm256_storeu_pd(lanes->squares + 4, squares_high);
    uint32_t counts[LANES];
    _mm256_storeu_si256((void *)counts, zeros);
    for (int lane = 0; lane < LANES; lane++) {
        lanes->min = min[lane] < lanes->min ? min[lane] : lanes->min;
        lanes->max = max[lane] > lanes->max ? max[lane] : lanes->max;
        lanes->zeros += counts[lane];
    }
    lanes->min += 0.0F;
    lanes->max += 0.0F;
}

AVX2 static void add_weighted(double *sums, const void *floats, double weight, size_t count, bool is_first)
{
    const char *from = floats;
    __m256d weights = _mm256_set1_pd(weight);
    for (; count >= 8; count -= 8, from += 32, sums += 8) {
        __m256d low = _mm256_mul_pd(weights, _mm256_cvtps_pd(_mm_loadu_ps((const void *)from)));
        __m256d high = _mm256_mul_pd(weights, _mm256_cvtps_pd(_mm_loadu_ps((const void *)(from + 16))));
        _mm256_storeu_pd(sums, is_first ? low : _mm256_add_pd(_mm256_loadu_pd(sums), low));
        _mm256_storeu_pd(sums + 4, is_first ? high : _mm256_add_pd(_mm256_loadu_pd(sums + 4), high));
    }
    PORTABLE_KERNELS.add_weighted(sums, from, weight, count, is_first);
}

/* Turns a mask of four doubles into one of four floats. */
AVX2 static inline __m128i narrow_mask(__m256d mask)
{
    __m256i evens = _mm256_setr_epi32(0, 2, 4, 6, 0, 2, 4, 6);
    return _mm256_castsi256_si128(_mm256_permutevar8x32_epi32(_mm256_castpd_si256(mask), evens));
}

AVX2 static inline __m128 make_sticky(__m128 narrow, __m256d wide)
{
    __m256d back = _mm256_cvtps_pd(narrow), sign = _mm256_set1_pd(-0.0);
    __m128i grew = narrow_mask(_mm256_cmp_pd(_mm256_andnot_pd(sign, back), _mm256_andnot_pd(sign, wide), _CMP_GT_OQ));
    __m128i is_inexact = _mm_srli_epi32(narrow_mask(_mm256_cmp_pd(back, wide, _CMP_NEQ_OQ)), 31);
    return _mm_castsi128_ps(_mm_or_si128(_mm_add_epi32(_mm_castps_si128(narrow), grew), is_inexact));
}

AVX2 static bool divide(void *floats, const double *sums, double divisor, size_t count, bool sticky, float limit)
{
    char *to = floats;
    __m256d divisors = _mm256_set1_pd(divisor);
    __m128 limits = _mm_set1_ps(limit), not_less = _mm_setzero_ps();
    for (; count >= 4; count -= 4, sums += 4, to += 16) {
        __m256d wide = _mm256_div_pd(_mm256_loadu_pd(sums), divisors);
        __m128 narrow = sticky ? make_sticky(_mm256_cvtpd_ps(wide), wide) : _mm256_cvtpd_ps(wide);
        not_less = _mm_or_ps(not_less, _mm_cmp_ps(narrow, limits, _CMP_NLT_UQ));
        _mm_storeu_ps((void *)to, narrow);
    }
    bool all_less = !_mm_movemask_ps(not_less);
    return PORTABLE_KERNELS.divide(to, sums, divisor, count, sticky, limit) && all_less;
}

enum { TILE_ROWS = 4, TILE_COLUMNS = 16 };

/* The sums of a tile stay in registers. Where the rows run out, the last one is computed again. */
AVX2 static inline void multiply_tile(const struct matrix_product *product, size_t row, size_t column)
{
    size_t rows[TILE_ROWS];
    __m256 low[TILE_ROWS], high[TILE_ROWS], scale = _mm256_set1_ps(product->scale);
#pragma GCC unroll 4
    for (size_t i = 0; i < TILE_ROWS; i++) {
        rows[i] = row + i < product->rows ? row + i : product->rows - 1;
        low[i] = high[i] = _mm256_setzero_ps();
    }
    for (size_t k = 0; k < product->rank; k++) {
        const float *right = product->right + k * product->columns + column;
        __m256 right_low = _mm256_loadu_ps(right), right_high = _mm256_loadu_ps(right + 8);
#pragma GCC unroll 4
        for (size_t i = 0; i < TILE_ROWS; i++) {
            __m256 left = _mm256_set1_ps(product->left[rows[i] * product->rank + k]);
            low[i] = _mm256_fmadd_ps(left, right_low, low[i]);
            high[i] = _mm256_fmadd_ps(left, right_high, high[i]);
        }
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < TILE_ROWS; i++) {
        char *to = product->out + 4 * (rows[i] * product->out_stride + column);
        _mm256_storeu_ps((void *)to, _mm256_mul_ps(low[i], scale));
        _mm256_storeu_ps((void *)(to + 32), _mm256_mul_ps(high[i], scale));
    }
}

AVX2 static void multiply(const struct matrix_product *shared)
{
    const struct matrix_product product = *shared; /* No store can change a copy, so it stays in registers. */
    size_t column = 0;
    for (; column + TILE_COLUMNS <= product.columns; column += TILE_COLUMNS)
        for (size_t row = 0; row < product.rows; row += TILE_ROWS)
            multiply_tile(&product, row, column);
    multiply_columns(shared, column);
}

AVX2 static inline void add_squares(__m256d sums[2], __m256 terms)
{
    __m256d low = _mm256_cvtps_pd(_mm256_castps256_ps128(terms)),
            high = _mm256_cvtps_pd(_mm256_extractf128_ps(terms, 1));
    sums[0] = _mm256_fmadd_pd(low, low, sums[0]);
    sums[1] = _mm256_fmadd_pd(high, high, sums[1]);
}

AVX2 static inline double add_lanes(const __m256d sums[2])
{
    __m256d four = _mm256_add_pd(sums[0], sums[1]);
    return (four[0] + four[2]) + (four[1] + four[3]);
}

AVX2 static double sum_squared_gaps(const float *a, const float *b, size_t count)
{
    __m256d sums[2] = {_mm256_setzero_pd(), _mm256_setzero_pd()};
    for (; count >= LANES; count -= LANES, a += LANES, b += LANES)
        add_squares(sums, _mm256_sub_ps(_mm256_loadu_ps(a), _mm256_loadu_ps(b)));
    double sum = add_lanes(sums);
    return count ? sum + PORTABLE_KERNELS.sum_squared_gaps(a, b, count) : sum;
}

AVX2 static double sum_squared_updates(const float *a, const float *b, float epsilon, size_t count)
{
    __m256d sums[2] = {_mm256_setzero_pd(), _mm256_setzero_pd()};
    for (; count >= LANES; count -= LANES, a += LANES, b += LANES) {
        __m256 divisors = _mm256_add_ps(_mm256_sqrt_ps(_mm256_loadu_ps(b)), _mm256_set1_ps(epsilon));
        add_squares(sums, _mm256_div_ps(_mm256_loadu_ps(a), divisors));
    }
    double sum = add_lanes(sums);
    return count ? sum + PORTABLE_KERNELS.sum_squared_updates(a, b, epsilon, count) : sum;
}

static bool processor_has_them(void)
{
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) &&
           c & bit_F16C;
}

const struct kernels *avx2_kernels(void)
{
    static const struct kernels kernels = {
        bfloat16_to_float, float_to_bfloat16,   half_to_float, float_to_half, add_floats,
        sum_squared_gaps,  sum_squared_updates, add_weighted,  divide,        multiply};
    static atomic_int known; /* cpuid is slow in a virtual machine */
    if (known == 0)
        known = processor_has_them() ? 1 : -1;
    return known > 0 ? &kernels : NULL;
}

#else

const struct kernels *avx2_kernels(void)
{
    return NULL;
}

#endif
