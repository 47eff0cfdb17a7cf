/* The kernels that gain from AVX-512. The rest of its set is that of AVX2. */
#include "tensor/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <pthread.h>

#define AVX512 __attribute__((target("avx512f")))

enum { WIDTH = 2 * LANES };

AVX512 static void float_to_bfloat16(void *out, const void *in, size_t count)
{
    char *to = out;
    const char *from = in;
    for (; count >= WIDTH; count -= WIDTH, from += 64, to += 32) {
        __m512 numbers = _mm512_loadu_ps(from);
        __m512i bits = _mm512_castps_si512(numbers);
        __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
        __m512i raised = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd);
        __mmask16 is_number = _mm512_cmp_ps_mask(numbers, numbers, _CMP_ORD_Q);
        __m512i rounded = _mm512_mask_srli_epi32(_mm512_set1_epi32(0x7fc0), is_number, raised, 16);
        _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16(rounded));
    }
    PORTABLE_KERNELS.float_to_bfloat16(to, from, count);
}

/* Each sum waits for the one before, and a plain addition is done sooner than a fused one. */
AVX512 static inline __m512d add_square(__m512d sums, __m512d terms)
{
    return _mm512_add_pd(sums, _mm512_mul_pd(terms, terms));
}

AVX512 static void add_floats(struct lanes *lanes, const float *values, size_t count)
{
    __m512d sum = _mm512_loadu_pd(lanes->sum), squares = _mm512_loadu_pd(lanes->squares);
    __m512 min = _mm512_set1_ps(lanes->min), max = _mm512_set1_ps(lanes->max);
    __m512i zeros = _mm512_setzero_si512();
    for (; count >= WIDTH; count -= WIDTH, values += WIDTH) {
        __m512 all = _mm512_loadu_ps(values);
        __m512d low = _mm512_cvtps_pd(_mm256_loadu_ps(values)), high = _mm512_cvtps_pd(_mm256_loadu_ps(values + LANES));
        sum = _mm512_add_pd(_mm512_add_pd(sum, low), high);
        squares = add_square(add_square(squares, low), high);
        min = _mm512_min_ps(all, min);
        max = _mm512_max_ps(all, max);
        __mmask16 is_zero = _mm512_cmp_ps_mask(all, _mm512_setzero_ps(), _CMP_EQ_OQ);
        zeros = _mm512_mask_add_epi32(zeros, is_zero, zeros, _mm512_set1_epi32(1));
    }
    _mm512_storeu_pd(lanes->sum, sum);
    _mm512_storeu_pd(lanes->squares, squares);
    lanes->min = _mm512_reduce_min_ps(min);
    lanes->max = _mm512_reduce_max_ps(max);
    lanes->zeros += (uint32_t)_mm512_reduce_add_epi32(zeros);
    PORTABLE_KERNELS.add_floats(lanes, values, count);
}

AVX512 static inline __m512d add_squares(__m512d sums, __m512 terms)
{
    __m256 high = _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(terms), 1));
    return add_square(add_square(sums, _mm512_cvtps_pd(_mm512_castps512_ps256(terms))), _mm512_cvtps_pd(high));
}

AVX512 static inline double add_lanes(__m512d sums)
{
    return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

/* Without `epsilon` the terms are gaps. Elements past the last whole LANES are added after the lanes are. */
AVX512 static inline double sum_squares(const float *a, const float *b, const float *epsilon, size_t count)
{
    __m512d sums = _mm512_setzero_pd();
    size_t rest = count % LANES, whole = count - rest;
    for (size_t i = 0; i < whole; i += WIDTH) {
        __mmask16 held = whole - i < WIDTH ? 0xff : 0xffff;
        __m512 ours = _mm512_maskz_loadu_ps(held, a + i), theirs = _mm512_maskz_loadu_ps(held, b + i);
        sums = add_squares(
            sums, epsilon
                      ? _mm512_maskz_div_ps(held, ours, _mm512_add_ps(_mm512_sqrt_ps(theirs), _mm512_set1_ps(*epsilon)))
                      : _mm512_sub_ps(ours, theirs));
    }
    double sum = add_lanes(sums);
    if (rest)
        sum += epsilon ? PORTABLE_KERNELS.sum_squared_updates(a + whole, b + whole, *epsilon, rest)
                       : PORTABLE_KERNELS.sum_squared_gaps(a + whole, b + whole, rest);
    return sum;
}

AVX512 static double sum_squared_gaps(const float *a, const float *b, size_t count)
{
    return sum_squares(a, b, NULL, count);
}

AVX512 static double sum_squared_updates(const float *a, const float *b, float epsilon, size_t count)
{
    return sum_squares(a, b, &epsilon, count);
}

static struct kernels kernels;

/* Processors from before VBMI2 lower their clock for these instructions, which would slow a trainer beside us. */
static void choose(void)
{
    if (!avx2_kernels() || !__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512vbmi2"))
        return;
    kernels = *avx2_kernels();
    kernels.float_to_bfloat16 = float_to_bfloat16;
    kernels.add_floats = add_floats;
    kernels.sum_squared_gaps = sum_squared_gaps;
    kernels.sum_squared_updates = sum_squared_updates;
}

const struct kernels *avx512_kernels(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose);
    return kernels.add_floats ? &kernels : NULL;
}

#else

const struct kernels *avx512_kernels(void)
{
    return NULL;
}

#endif
