/* Vectors of LANES floats. The including file defines LANES, TARGET and NAMED. */

#define KERNEL static inline TARGET

typedef float floats __attribute__((vector_size(4 * LANES), may_alias));
typedef float loose_floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef double doubles __attribute__((vector_size(4 * LANES), aligned(8), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

/* Registers are padded, so a loop may run on to the end of its last group of vectors. */
#define GROUP 4
#define AT(array, i) (*(floats *)((array) + (i)))
#define EACH_VECTOR(i, n) _Pragma("GCC unroll 4") for (int64_t i = 0; i < (n); i += LANES)
#define EACH_GROUP(i, n) for (int64_t i = 0; i < (n); i += GROUP * LANES)
#define IN_GROUP(g) _Pragma("GCC unroll 4") for (int g = 0; g < GROUP; g++)

KERNEL floats all(float value) { return value - (floats){0}; }
KERNEL floats only(ints mask, floats x) { return (floats)(mask & (ints)x); }
KERNEL floats pick(ints mask, floats x, floats y) {
    return (floats)((mask & (ints)x) | (~mask & (ints)y));
}
KERNEL floats magnitude(floats x) { return (floats)((ints)x & 0x7FFFFFFF); }

KERNEL ints lane_numbers(void) {
    ints lanes = {0};
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    return lanes;
}

KERNEL int64_t sum_lanes(ints counts) {
    int64_t total = 0;
    for (int lane = 0; lane < LANES; lane++) total += counts[lane];
    return total;
}

KERNEL uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

KERNEL float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}
