/* Steps that summarise a tile. */

/* Sums run in double precision over the same 32 strands on every processor, so that the result
   does not depend on the vector width. */
#define STRANDS 32
KERNEL void fold_strands(double *strands) {
    for (int k = 0; k < 8; k++) strands[k] += strands[k + 8] + (strands[k + 16] + strands[k + 24]);
}
KERNEL double sum_strands(const double *strands) {
    return ((strands[0] + strands[4]) + (strands[1] + strands[5])) +
           ((strands[2] + strands[6]) + (strands[3] + strands[7]));
}
#define SUM(total, i, n, term)                                                                     \
    do {                                                                                           \
        double strands[STRANDS] = {0};                                                             \
        int64_t done = 0;                                                                          \
        for (; done + STRANDS <= (n); done += STRANDS)                                             \
            for (int64_t i = done; i < done + STRANDS; i++) strands[i - done] += (term);           \
        fold_strands(strands);                                                                     \
        for (int64_t i = done; i < (n); i++) strands[0] += (term);                                 \
        (total) += sum_strands(strands);                                                           \
    } while (0)

KERNEL double sum_absolute(const float *x, int64_t n) {
    double total = 0;
    SUM(total, i, n, (double)fabsf(x[i]));
    return total;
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

typedef struct {
    ints above, from_high, from_low;
    float *first, *end; /* of the magnitudes between */
} counts;

KERNEL counts start_tally(float *between, const double *totals) {
    float *first = between + (int64_t)totals[BETWEEN];
    return (counts){.first = first, .end = first};
}

SPECIALISED void count_sizes(counts *c, floats size, floats low, floats high) {
    flags from_high = at_least(size, high);
    c->above = count_where(greater(size, high), c->above);
    c->from_high = count_where(from_high, c->from_high);
    c->from_low = count_where(at_least(size, low), c->from_low);
    c->end = append(c->end, greater(size, low) & ~from_high, size);
}

KERNEL void end_tally(const counts *c, double *totals) {
    totals[ABOVE] += sum_lanes(c->above);
    totals[AT_HIGH] += sum_lanes(c->from_high - c->above);
    totals[BETWEEN] += c->end - c->first;
    totals[AT_LOW] += sum_lanes(c->from_low - c->from_high) - (c->end - c->first);
}

KERNEL void tally(float *x, float low, float high, float *between, double *totals, int64_t n) {
    for (int64_t i = n; i % LANES; i++) x[i] = NAN; /* the padding then fails every comparison */
    counts c = start_tally(between, totals);
    EACH_VECTOR(i, n) count_sizes(&c, magnitude(AT(x, i)), all(low), all(high));
    end_tally(&c, totals);
}
