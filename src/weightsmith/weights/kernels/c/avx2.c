#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define TARGET __attribute__((target("avx2,fma,f16c,popcnt")))
#define NAMED(name) name##_avx2
#define WIDEN_HALVES(in) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(in)))
#define WIDEN_BFLOATS(in)                                                                          \
    (floats)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)(in))) << 16)
#define NARROW_TO_HALVES(out, x)                                                                   \
    _mm_storeu_si128((__m128i *)(out), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT))
#define WIDEN_FLOATS(x, half) _mm256_cvtps_pd((half) ? _mm256_extractf128_ps(x, 1) : _mm256_castps256_ps128(x))
#define MULTIPLY_ADD _mm256_fmadd_pd
#define LOWER _mm256_min_ps
#define HIGHER _mm256_max_ps

/* For each set of lanes, their numbers in order. */
static int lanes_in[256][8] __attribute__((aligned(32)));

__attribute__((constructor)) static void list_lanes(void) {
    for (int set = 0; set < 256; set++)
        for (int lane = 0, count = 0; lane < 8; lane++)
            if (set >> lane & 1) lanes_in[set][count++] = lane;
}

#define APPEND(end, mask, values)                                                                  \
    int set = _mm256_movemask_ps((__m256)(mask));                                                  \
    __m256i order = _mm256_load_si256((const __m256i *)lanes_in[set]);                             \
    _mm256_storeu_ps(end, _mm256_permutevar8x32_ps(values, order));                                \
    end += __builtin_popcount(set)

#include "interpreter.h"
#endif
