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

static bool processor_has_them(void)
{
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) &&
           c & bit_F16C;
}

const struct kernels *avx2_kernels(void)
{
    static const struct kernels kernels = {bfloat16_to_float, float_to_bfloat16, half_to_float, float_to_half,
                                           add_floats};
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
