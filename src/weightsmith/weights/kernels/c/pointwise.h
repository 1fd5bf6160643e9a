/* Steps that give one value for each element of a tile. `out` is never one of the operands. */

typedef struct {
    const float *registers;
    const int32_t *numbers;
    int64_t stride;
    int32_t count;
} operands;

KERNEL const float *operand(operands xs, int32_t k) { return xs.registers + xs.numbers[k] * xs.stride; }

KERNEL void weighted_sum(float *restrict out, operands xs, const float *weights, int64_t n) {
    if (xs.count == 2) { /* every task vector is one of these */
        const float *x = operand(xs, 0), *y = operand(xs, 1), a = weights[0], b = weights[1];
        EACH_VECTOR(i, n) AT(out, i) = a * AT(x, i) + b * AT(y, i);
        return;
    }
    EACH_GROUP(i, n) {
        floats sum[GROUP];
        IN_GROUP(g) sum[g] = weights[0] * AT(operand(xs, 0), i + g * LANES);
        for (int32_t k = 1; k < xs.count; k++)
            IN_GROUP(g) sum[g] += weights[k] * AT(operand(xs, k), i + g * LANES);
        IN_GROUP(g) AT(out, i + g * LANES) = sum[g];
    }
}

KERNEL void power(float *restrict out, const float *x, double exponent, int64_t n) {
    if (exponent == 0.5)
        for (int64_t i = 0; i < n; i++) out[i] = sqrtf(x[i]);
    else
        for (int64_t i = 0; i < n; i++) out[i] = (float)pow(x[i], exponent);
}

KERNEL void clamp(float *restrict out, const float *x, float low, float high, int64_t n) {
    EACH_VECTOR(i, n) {
        floats raised = pick(AT(x, i) < low, all(low), AT(x, i));
        AT(out, i) = pick(raised > high, all(high), raised);
    }
}

KERNEL void choose(float *restrict out, const float *score, const float *x, const float *y,
                   float size, double ties_left, int64_t n) {
    /* Magnitudes order like their bits, so "at least" is "more than the next float down". */
    int32_t bar = (int32_t)bits_of(size) - (ties_left > 0);
    EACH_VECTOR(i, n) AT(out, i) = pick((ints)magnitude(AT(score, i)) > bar, AT(x, i), AT(y, i));
    if (ties_left > 0 && ties_left < n)
        for (int64_t i = (int64_t)ties_left; i < n; i++)
            if (fabsf(score[i]) == size) out[i] = y[i];
}

/* 31 random bits for each position. reference.py holds the same function. */
KERNEL ints hash(words position, uint32_t first_key, uint32_t second_key) {
    words x = position * 0x9E3779B1u + first_key;
    x = (x ^ x >> 16) * 0x21F0AAADu ^ second_key;
    x = (x ^ x >> 15) * 0x735A2D97u;
    return (ints)((x ^ x >> 15) >> 1);
}

KERNEL words positions(int64_t first) { return (words)lane_numbers() + (uint32_t)first; }

KERNEL void draw(float *restrict out, const float *x, const double *numbers, int64_t start, int64_t n) {
    int32_t limit = (int32_t)numbers[0];
    uint32_t first_key = (uint32_t)numbers[1], second_key = (uint32_t)numbers[2];
    words position = positions(start);
    EACH_VECTOR(i, n) {
        AT(out, i) = only(hash(position, first_key, second_key) < limit, AT(x, i));
        position += LANES;
    }
}

/* Each element meets a random rival from its line, and draws against the higher limit if it is
   the larger. Its chance of that is its scaled rank, so no line needs sorting. */
KERNEL void ranked_draw(float *restrict out, const float *x, const double *numbers, int64_t start,
                        int64_t n, int32_t row) {
    int32_t low = (int32_t)numbers[0], high = (int32_t)numbers[1], stride = (int32_t)numbers[4];
    uint32_t first_key = (uint32_t)numbers[2], second_key = (uint32_t)numbers[3];
    uint64_t others = row / stride - 1;
    enum { BATCH = 256 };
    for (int64_t first = 0; first < n; first += row) {
        const float *line = x + first;
        for (int32_t done = 0; done < row; done += BATCH) {
            int32_t count = row - done < BATCH ? row - done : BATCH;
            int32_t dice[BATCH] __attribute__((aligned(64))), rivals[BATCH] __attribute__((aligned(64)));
            float rival_sizes[BATCH];
            EACH_VECTOR(i, count) {
                words position = positions(start + first + done + i);
                ints die = hash(position, first_key, second_key);
                ints rival = hash(position, second_key, first_key);
                memcpy(dice + i, &die, sizeof die);
                memcpy(rivals + i, &rival, sizeof rival);
            }
            for (int32_t i = 0; i < count; i++) {
                int32_t steps = 1 + (int32_t)((uint64_t)(uint32_t)rivals[i] * (uint32_t)others >> 31);
                int32_t rival = done + i + steps * stride;
                rivals[i] = rival >= row ? rival - row : rival;
            }
            for (int32_t i = 0; i < count; i++) rival_sizes[i] = fabsf(line[rivals[i]]);
            for (int32_t i = 0; i < count; i++) {
                float value = line[done + i], size = fabsf(value);
                int wins = (size > rival_sizes[i]) | ((size == rival_sizes[i]) & (done + i < rivals[i]));
                out[first + done + i] = dice[i] < (wins ? high : low) ? value : 0;
            }
        }
    }
}

KERNEL void vote(float *restrict out, operands xs, const float *numbers, int64_t n) {
    const float *voices = numbers, *weights = numbers + xs.count;
    int average = numbers[2 * xs.count] != 0;
    EACH_GROUP(i, n) {
        floats side[GROUP], sum[GROUP], divisor[GROUP];
        IN_GROUP(g) side[g] = sum[g] = divisor[g] = all(0);
        for (int32_t k = 0; k < xs.count; k++)
            IN_GROUP(g) side[g] += voices[k] * AT(operand(xs, k), i + g * LANES);
        IN_GROUP(g) side[g] = pick(side[g] < 0, all(-1), all(1));
        for (int32_t k = 0; k < xs.count; k++) IN_GROUP(g) {
            floats x = AT(operand(xs, k), i + g * LANES);
            ints agrees = voices[k] * x * side[g] > 0;
            sum[g] += only(agrees, weights[k] * x);
            divisor[g] += only(agrees, all(weights[k]));
        }
        if (average) IN_GROUP(g) sum[g] /= pick(divisor[g] == 0, all(1), divisor[g]);
        IN_GROUP(g) AT(out, i + g * LANES) = sum[g];
    }
}

/* out = left @ right, with each sum taken in the order of the rank, whatever the vector width. */
TARGET void NAMED(multiply)(const float *left, const float *right, float *out, int64_t rows,
                            int64_t rank, int64_t columns) {
    int64_t whole = columns - columns % (GROUP * LANES);
    for (int64_t i = 0; i < whole; i += GROUP * LANES)
        for (int64_t row = 0; row < rows; row += 2) {
            int64_t next = row + 1 < rows ? row + 1 : row;
            floats upper[GROUP], lower[GROUP];
            IN_GROUP(g) upper[g] = lower[g] = all(0);
            for (int64_t k = 0; k < rank; k++) IN_GROUP(g) {
                floats factor = *(const loose_floats *)(right + k * columns + i + g * LANES);
                upper[g] += left[row * rank + k] * factor;
                lower[g] += left[next * rank + k] * factor;
            }
            IN_GROUP(g) {
                *(loose_floats *)(out + row * columns + i + g * LANES) = upper[g];
                *(loose_floats *)(out + next * columns + i + g * LANES) = lower[g];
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
