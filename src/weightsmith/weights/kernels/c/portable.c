/* For any processor: four lanes are SSE2 on x86-64 and NEON on Arm. */
#define LANES 4
#define TARGET
#define NAMED(name) name##_portable
#ifdef __aarch64__
#include <arm_neon.h>
#define WIDEN_HALVES(in) (floats) vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *)(in))))
#define NARROW_TO_HALVES(out, x) vst1_u8((uint8_t *)(out), vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)(x))))
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#define LOWER _mm_min_ps
#define HIGHER _mm_max_ps
#endif
#define MULTIPLY_ADD(x, y, sum) ((x) * (y) + (sum))
#include "interpreter.h"

/* 0: only this build runs here; 1: the AVX2 build too; 2: the AVX-512 build too. */
int64_t best_instruction_set(void) {
#ifdef __x86_64__
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return 2;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 1;
#endif
    return 0;
}
