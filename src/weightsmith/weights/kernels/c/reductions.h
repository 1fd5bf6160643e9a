/* Steps that summarise a tile. */

/* Sums run in double precision over the same 32 strands on every processor, so that the result
   does not depend on the vector width. */
#define STRANDS 32
KERNEL double sum_pairs(const double *pairs) {
    double four[4];
    for (int k = 0; k < 4; k++) four[k] = (pairs[k] + pairs[k + 8]) + (pairs[k + 4] + pairs[k + 12]);
    return (four[0] + four[2]) + (four[1] + four[3]);
}
KERNEL double sum_strands(const double *strands) {
    double pairs[STRANDS / 2];
    for (int k = 0; k < STRANDS / 2; k++) pairs[k] = strands[2 * k] + strands[2 * k + 1];
    return sum_pairs(pairs);
}
#define ADD_TO_STRANDS(strands, i, from, to, term)                                                 \
    do {                                                                                           \
        int64_t done = (from);                                                                     \
        for (; done + STRANDS <= (to); done += STRANDS)                                            \
            for (int64_t i = done; i < done + STRANDS; i++) strands[i - done] += (term);           \
        for (int64_t i = done; i < (to); i++) strands[i - done] += (term);                         \
    } while (0)
#define SUM(total, i, n, term)                                                                     \
    do {                                                                                           \
        double strands[STRANDS] = {0};                                                             \
        ADD_TO_STRANDS(strands, i, 0, n, term);                                                    \
        (total) += sum_strands(strands);                                                           \
    } while (0)

/* Magnitudes cannot cancel, so each strand first adds eight in single precision. */
#define SHORT_SUMS (8 * STRANDS)
KERNEL double sum_absolute(const float *x, int64_t n) {
    double strands[STRANDS] = {0};
    for (int64_t first = 0; first < n; first += SHORT_SUMS) {
        const int64_t end = n - first < SHORT_SUMS ? n : first + SHORT_SUMS;
        float sums[STRANDS] = {0};
        ADD_TO_STRANDS(sums, i, first, end, fabsf(x[i]));
        for (int k = 0; k < STRANDS; k++) strands[k] += sums[k];
    }
    return sum_strands(strands);
}

KERNEL double dot(const float *x, const float *y, int64_t n) {
    double total = 0;
    SUM(total, i, n, (double)x[i] * y[i]);
    return total;
}

/* e^x for x <= 0, to about one unit in the last place. The C library's does not vectorise. */
KERNEL double exponential(double x) {
    x = x < -700 ? -700 : x;
    double shifted = x * 0x1.71547652B82FEp0 + 0x1.8p52, twos = shifted - 0x1.8p52;
    double rest = x - twos * 0x1.62E42FEEp-1 - twos * 0x1.A39EF35793C76p-33;
    /* Taylor's series in three short chains, which the processor can work on side by side. */
    double square = rest * rest, fourth = square * square, scale;
    double low = (1 / 2.0 + rest * (1 / 6.0)) + square * (1 / 24.0 + rest * (1 / 120.0));
    double middle = (1 / 720.0 + rest * (1 / 5040.0)) + square * (1 / 40320.0 + rest * (1 / 362880.0));
    double high = (1 / 3628800.0 + rest * (1 / 39916800.0)) + square * (1 / 479001600.0);
    double series = 1 + (rest + square * (low + fourth * (middle + fourth * high)));
    uint64_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 1023) << 52;
    memcpy(&scale, &bits, sizeof scale);
    return series * scale;
}

/* The same for |x| <= NEAR, in half the time. */
#define NEAR 0.2
KERNEL double exponential_near_zero(double x) {
    double square = x * x, fourth = square * square;
    double low = (1 / 2.0 + x * (1 / 6.0)) + square * (1 / 24.0 + x * (1 / 120.0));
    double high = (1 / 720.0 + x * (1 / 5040.0)) + square * (1 / 40320.0 + x * (1 / 362880.0));
    return 1 + (x + square * (low + fourth * high));
}

/* Widens the range from `ends[0]` to `ends[1]` to hold the values. */
KERNEL void spread(const float *x, int64_t n, double *ends) {
    floats lows = all(x[0]), highs = lows;
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) {
        floats next = *(const loose_floats *)(x + i);
        lows = pick(greater(lows, next), next, lows), highs = pick(greater(next, highs), next, highs);
    }
    for (int64_t k = i - LANES; k < n; k++) {
        float low = k < i ? lows[i - k - 1] : x[k], high = k < i ? highs[i - k - 1] : x[k];
        ends[0] = low < ends[0] ? low : ends[0], ends[1] = LARGER(ends[1], high);
    }
}

/* Between a model and its fine-tune this is a tiny difference of large terms, hence the doubles.
   A softmax allows any shift: to the middle of a narrow range, as weights have, or else to the top. */
KERNEL double divergence(const float *x, const float *y, int64_t n) {
    double xs[2] = {x[0], x[0]}, ys[2] = {y[0], y[0]}, x_mass = 0, y_mass = 0, gap = 0;
    spread(x, n, xs), spread(y, n, ys);
    const int is_narrow = xs[1] - xs[0] <= 2 * NEAR && ys[1] - ys[0] <= 2 * NEAR;
    const double x_shift = is_narrow ? (xs[0] + xs[1]) / 2 : xs[1];
    const double y_shift = is_narrow ? (ys[0] + ys[1]) / 2 : ys[1];
    enum { BATCH = 512 };
    for (int64_t first = 0; first < n; first += BATCH, x += BATCH, y += BATCH) {
        int64_t count = n - first < BATCH ? n - first : BATCH;
        double p[BATCH], q[BATCH], pulls[BATCH];
#define WEIGH(exp)                                                                                 \
    for (int64_t i = 0; i < count; i++) {                                                          \
        double u = x[i] - x_shift, v = y[i] - y_shift;                                             \
        p[i] = exp(u), q[i] = exp(v), pulls[i] = p[i] * (u - v);                                   \
    }
        if (is_narrow) WEIGH(exponential_near_zero) else WEIGH(exponential)
        SUM(x_mass, i, count, p[i]);
        SUM(y_mass, i, count, q[i]);
        SUM(gap, i, count, pulls[i]);
    }
    return gap / x_mass - log(x_mass / y_mass);
}

/* Writes up to a vector past the last value kept; the buffer has room for that. */
KERNEL float *append(float *end, flags where, floats values) {
#ifdef APPEND
    APPEND(end, where, values);
#else
    for (int lane = 0; lane < LANES; lane++) {
        *end = values[lane];
        end -= where[lane];
    }
#endif
    return end;
}

KERNEL void tally(float *x, float low, float high, float *between, double *totals, int64_t n) {
    *(loose_floats *)(x + n) = all(NAN); /* the padding then fails every comparison */
    float *const first = between + (int64_t)totals[BETWEEN], *end = first;
    ints over = {0}, from_high = {0}, from_low = {0};
    for (int64_t i = 0; i < n; i += LANES) {
        floats size = magnitude(AT(x, i));
        flags is_high = at_least(size, all(high));
        over = count_where(greater(size, all(high)), over);
        from_high = count_where(is_high, from_high);
        from_low = count_where(at_least(size, all(low)), from_low);
        end = append(end, greater(size, all(low)) & ~is_high, size);
    }
    totals[ABOVE] += sum_lanes(over);
    totals[AT_HIGH] += sum_lanes(from_high - over);
    totals[BETWEEN] += end - first;
    totals[AT_LOW] += sum_lanes(from_low - from_high) - (end - first);
}
