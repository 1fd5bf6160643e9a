/* For any processor: four lanes are SSE2 on x86-64 and NEON on Arm. */
#define LANES 4
#define TARGET
#define NAMED(name) name##_portable
#define WIDEN_FLOATS(in) ((doubles){(in)[0], (in)[1]})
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
