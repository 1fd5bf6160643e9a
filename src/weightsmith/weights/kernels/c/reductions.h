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

KERNEL float largest(const float *x, int64_t n) {
    floats tops = all(x[0]);
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) {
        floats next = *(const loose_floats *)(x + i);
        tops = pick(greater(next, tops), next, tops);
    }
    float top = x[0];
    for (int lane = 0; lane < LANES; lane++) top = LARGER(top, tops[lane]);
    for (; i < n; i++) top = LARGER(top, x[i]);
    return top;
}

/* Between a model and its fine-tune this is a tiny difference of large terms, hence the doubles. */
KERNEL double divergence(const float *x, const float *y, int64_t n) {
    double x_top = largest(x, n), y_top = largest(y, n), x_mass = 0, y_mass = 0, gap = 0;
    enum { BATCH = 512 };
    for (int64_t first = 0; first < n; first += BATCH, x += BATCH, y += BATCH) {
        int64_t count = n - first < BATCH ? n - first : BATCH;
        double p[BATCH], q[BATCH];
        for (int64_t i = 0; i < count; i++) {
            p[i] = exponential(x[i] - x_top);
            q[i] = exponential(y[i] - y_top);
        }
        SUM(x_mass, i, count, p[i]);
        SUM(y_mass, i, count, q[i]);
        SUM(gap, i, count, p[i] * ((x[i] - x_top) - (y[i] - y_top)));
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
