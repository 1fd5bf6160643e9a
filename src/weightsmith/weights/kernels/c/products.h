/* The matrix product that gives an adapter's delta. */

/* The rows and vectors of the result that are summed at once, in the processor's registers. */
#define TALL 4
#define WIDE (LANES == 16 ? 4 : 2)

/* out = left @ right, with each sum taken in the order of the rank, whatever the vector width. */
TARGET void NAMED(multiply)(const float *left, const float *right, float *out, int64_t rows,
                            int64_t rank, int64_t columns) {
    const int64_t whole = columns - columns % (WIDE * LANES);
    for (int64_t first = 0; first < rows; first += TALL) {
        int64_t row[TALL];
        UNROLLED(r, TALL) row[r] = first + r < rows ? first + r : first;
        for (int64_t i = 0; i < whole; i += WIDE * LANES) {
            floats sums[TALL][WIDE];
            UNROLLED(r, TALL) UNROLLED(v, WIDE) sums[r][v] = all(0);
            for (int64_t k = 0; k < rank; k++) UNROLLED(v, WIDE) {
                floats factor = *(const loose_floats *)(right + k * columns + i + v * LANES);
                UNROLLED(r, TALL) sums[r][v] += left[row[r] * rank + k] * factor;
            }
            UNROLLED(r, TALL) UNROLLED(v, WIDE) {
                *(loose_floats *)(out + row[r] * columns + i + v * LANES) = sums[r][v];
            }
        }
    }
    for (int64_t row = 0; row < rows; row++) {
        float *restrict sums = out + row * columns;
        for (int64_t i = whole; i < columns; i++) sums[i] = 0;
        for (int64_t k = 0; k < rank; k++)
            for (int64_t i = whole; i < columns; i++)
                sums[i] += left[row * rank + k] * right[k * columns + i];
    }
}
