/* Whole programs of the commonest shapes, each as one loop that keeps its values in the processor's
   registers. chains.py recognises them. They give the interpreter's very bits, and leave it every
   tile that is irregular: a short one, one with the end of a cut, or one that may not be finite. */

/* A term, for one tile. */
typedef struct {
    const char *in;
    float weight, scale;
    int32_t bar, top; /* a band keeps magnitudes above `bar` up to `top`; a draw, dice under `bar` */
    uint32_t first_key, second_key;
} stream;

#define ITEMSIZE(format) ((format) == F32 ? 4 : 2)

/* Two vectors are read at a time. Of bfloat16 they take the even and the odd elements, which needs
   no shuffle. */
SPECIALISED ints places(const int half, const enum format format) {
    return format == BF16 ? 2 * lane_numbers() + half : lane_numbers() + half * LANES;
}

SPECIALISED floats read_half(const char *in, int64_t i, const int half, const enum format format) {
    if (format == F32) return *(const loose_floats *)(in + 4 * (i + half * LANES));
    if (format == F16) return read_halves(in + 2 * (i + half * LANES));
    words both = *(const loose_words *)(in + 2 * i);
    return (floats)(half ? both & 0xFFFF0000 : both << 16);
}

SPECIALISED void write_pair(char *out, int64_t i, const floats *x, const enum format format) {
    if (format == BF16) {
        words rounded[2];
        UNROLLED(h, 2) rounded[h] = (words)x[h] + 0x7FFF + ((words)x[h] >> 16 & 1);
        *(loose_words *)(out + 2 * i) = rounded[0] >> 16 | (rounded[1] & 0xFFFF0000);
    } else {
        UNROLLED(h, 2) {
            if (format == F32) *(loose_floats *)(out + 4 * (i + h * LANES)) = x[h];
            else write_halves(out + 2 * (i + h * LANES), x[h]);
        }
    }
}

SPECIALISED floats thinned(floats x, const stream *s, words mixed, const enum thinning thinning) {
    if (thinning == DRAWN) return only(above(all_ints(s->bar), dice(mixed, s->first_key, s->second_key)), x);
    if (thinning == WHOLE) return x;
    ints size = (ints)magnitude(x);
    return only(above(size, all_ints(s->bar)) & ~above(size, all_ints(s->top)), x);
}

/* base + lambda * (the sum or the vote of the terms), or with no base the sum alone. */
SPECIALISED int combine(const stream *streams, int count, const char *base, float lambda, char *out,
                        int64_t start, int64_t n, const enum chain_kind kind,
                        const enum thinning thinning, const enum format format) {
    const int32_t too_large = bits_of(format == F16 ? 65520.0f : 0x1p127f);
    floats stain = all(0); /* of all that may be dropped on the way: a NaN, unless all was finite */
    ints faults = {0};
    words mixed[2];
    UNROLLED(h, 2) mixed[h] = mix((words)places(h, format) + (uint32_t)start);
    for (int64_t i = 0; i < n; i += 2 * LANES) {
        floats from[2], sum[2], seen = all(0);
        ballot votes[2] = {0};
        UNROLLED(h, 2) from[h] = kind == PLAIN_SUM ? all(0) : read_half(base, i, h, format);
        UNROLLED(h, 2) sum[h] = all(-0.0f);
        for (const stream *s = streams; s < streams + count; s++) UNROLLED(h, 2) {
            floats x = read_half(s->in, i, h, format) - from[h];
            if (thinning != WHOLE) seen += x;
            if (kind != PLAIN_SUM) x = s->scale * thinned(x, s, mixed[h], thinning);
            if (kind <= DELTA_SUM) sum[h] += s->weight * x;
            else cast(&votes[h], x, s->weight, s->weight);
        }
        UNROLLED(h, 2) {
            if (kind > DELTA_SUM) sum[h] = elected(&votes[h], kind == MEAN_VOTE), seen += votes[h].side;
            if (kind != PLAIN_SUM) sum[h] = from[h] + lambda * sum[h];
            faults = count_where(above((ints)magnitude(sum[h]), all_ints(too_large - 1)), faults);
            mixed[h] += mix((words)all_ints(2 * LANES));
        }
        if (thinning != WHOLE || kind > DELTA_SUM) stain += seen;
        write_pair(out, i, sum, format);
    }
    return !sum_lanes(count_where(~equal(stain * 0, all(0)), faults));
}

SPECIALISED int tally_deltas(const program *p, const stream *streams, const char *base, int64_t n,
                             const enum format format) {
    const int count = p->chain->count;
    counts found[count];
    floats stain[2] = {0};
    for (int k = 0; k < count; k++) {
        const floats low = all(p->chain->terms[k].numbers[0]), high = all(p->chain->terms[k].numbers[1]);
        const char *in = streams[k].in;
        counts own = start_tally(p->buffers[k], p->totals + k * TOTALS_PER_BUFFER);
        for (int64_t i = 0; i < n; i += 2 * LANES) UNROLLED(h, 2) {
            floats size = magnitude(read_half(in, i, h, format) - read_half(base, i, h, format));
            stain[h] += size;
            count_sizes(&own, size, low, high);
        }
        found[k] = own;
    }
    if (sum_lanes(count_where(~equal((stain[0] + stain[1]) * 0, all(0)), all_ints(0)))) return 0;
    for (int k = 0; k < count; k++) end_tally(&found[k], p->totals + k * TOTALS_PER_BUFFER);
    return 1;
}

/* The sum of strands that lie as the vectors were read, in the order of `sum_strands`. */
SPECIALISED double sum_as_read(const double *read, const enum format format) {
    double strands[STRANDS];
    for (int first = 0; first < STRANDS; first += 2 * LANES)
        for (int lane = 0; lane < LANES; lane++) UNROLLED(h, 2)
            strands[first + (format == BF16 ? 2 * lane + h : lane + h * LANES)] = read[first + h * LANES + lane];
    fold_strands(strands);
    return sum_strands(strands);
}

KERNEL int add_if_finite(double *totals, const double *sums, int count) {
    for (int k = 0; k < count; k++)
        if (!isfinite(sums[k])) return 0;
    for (int k = 0; k < count; k++) totals[k * TOTALS_PER_BUFFER] += sums[k];
    return 1;
}

/* The sums of magnitudes of what each draw keeps, and then of each whole delta. */
SPECIALISED int sum_draws(const program *p, const stream *streams, const char *base, int64_t start,
                          int64_t n, const enum format format) {
    const int count = p->chain->count;
    double sums[2 * count], strands[2][STRANDS];
    for (int k = 0; k < count; k++) {
        const stream s = streams[k];
        for (int first = 0; first < STRANDS; first += 2 * LANES) {
            doubles kept[4] = {0}, whole[4] = {0};
            words mixed[2];
            UNROLLED(h, 2) mixed[h] = mix((words)places(h, format) + (uint32_t)(start + first));
            for (int64_t i = first; i < n; i += STRANDS) UNROLLED(h, 2) {
                floats size = magnitude(read_half(s.in, i, h, format) - read_half(base, i, h, format));
                floats drawn = thinned(size, &s, mixed[h], DRAWN);
                UNROLLED(q, 2) kept[2 * h + q] += widened(drawn, q), whole[2 * h + q] += widened(size, q);
                mixed[h] += mix((words)all_ints(STRANDS));
            }
            UNROLLED(q, 4) *(doubles *)(strands[0] + first + q * LANES / 2) = kept[q];
            UNROLLED(q, 4) *(doubles *)(strands[1] + first + q * LANES / 2) = whole[q];
        }
        UNROLLED(which, 2) sums[which * count + k] = sum_as_read(strands[which], format);
    }
    return add_if_finite(p->totals, sums, 2 * count);
}

/* The dot product of every pair, with each value widened once. A product of two floats is exact as
   a double, so a fused multiply-add changes nothing. */
#define MOST_IN_GRAM 4
#define PAIRS(count) ((count) * ((count) + 1) / 2)
SPECIALISED int gram(const program *p, const stream *streams, const char *base, int64_t n,
                     const int count, const int has_base, const enum format format) {
    double sums[PAIRS(MOST_IN_GRAM)], strands[PAIRS(MOST_IN_GRAM)][STRANDS];
    for (int first = 0; first < STRANDS; first += 2 * LANES) UNROLLED(h, 2) {
        doubles dots[PAIRS(MOST_IN_GRAM)][2] = {0}, wide[MOST_IN_GRAM][2];
        for (int64_t i = first; i < n; i += STRANDS) UNROLLED(a, count) {
            floats x = read_half(streams[a].in, i, h, format);
            if (has_base) x -= read_half(base, i, h, format);
            UNROLLED(q, 2) {
                wide[a][q] = widened(x, q);
                UNROLLED(b, a + 1)
                    dots[PAIRS(a) + b][q] = MULTIPLY_ADD(wide[a][q], wide[b][q], dots[PAIRS(a) + b][q]);
            }
        }
        UNROLLED(pair, PAIRS(count)) UNROLLED(q, 2)
            *(doubles *)(strands[pair] + first + (2 * h + q) * LANES / 2) = dots[pair][q];
    }
    for (int pair = 0; pair < PAIRS(count); pair++) sums[pair] = sum_as_read(strands[pair], format);
    return add_if_finite(p->totals, sums, PAIRS(count));
}

/* The bar of a cut within a tile, as `choose` has it. Says whether one bar serves the whole tile. */
KERNEL int bar_of(const double *cut, int64_t start, int64_t n, int32_t *bar) {
    double ties_left = cut[1] - start;
    *bar = (int32_t)bits_of(cut[0]) - (ties_left > 0);
    return !(ties_left > 0 && ties_left < n);
}

KERNEL char *place_in(const program *p, int64_t buffer, int64_t at, int itemsize) {
    return (char *)p->buffers[buffer] + (at - p->origins[buffer]) * itemsize;
}

SPECIALISED int chain_in(const program *p, int64_t start, int64_t at, int64_t n, const enum format format) {
    const chain *c = p->chain;
    const int count = c->count, kind = c->kind, thinning = c->thinning;
    const char *base = c->base < 0 ? NULL : place_in(p, c->base, at, ITEMSIZE(format));
    stream streams[count];
    for (int k = 0; k < count; k++) {
        const term *t = c->terms + k;
        stream *s = streams + k;
        *s = (stream){.in = place_in(p, t->buffer, at, ITEMSIZE(format)), .weight = t->weight, .scale = t->scale};
        if (thinning == DRAWN) s->bar = t->numbers[0], s->first_key = t->numbers[1], s->second_key = t->numbers[2];
        if (thinning == BANDED && !(bar_of(t->numbers, start, n, &s->bar) && bar_of(t->numbers + 2, start, n, &s->top)))
            return 0;
    }
    if (kind == TALLIES) return tally_deltas(p, streams, base, n, format);
    if (kind == DRAWN_SUMS) return sum_draws(p, streams, base, start, n, format);
#define GRAM_OF(size)                                                                              \
    if (kind == GRAM && count == size)                                                             \
        return base ? gram(p, streams, base, n, size, 1, format) : gram(p, streams, base, n, size, 0, format);
    GRAM_OF(2) GRAM_OF(3) GRAM_OF(4)
    char *out = place_in(p, 0, at, ITEMSIZE(format));
#define COMBINED(how, thin)                                                                        \
    if (kind == how && thinning == thin)                                                           \
        return combine(streams, count, base, c->lambda, out, start, n, how, thin, format);
#define THINNED_ANY_WAY(how) COMBINED(how, WHOLE) COMBINED(how, BANDED) COMBINED(how, DRAWN)
    COMBINED(PLAIN_SUM, WHOLE) THINNED_ANY_WAY(DELTA_SUM) THINNED_ANY_WAY(SUM_VOTE) THINNED_ANY_WAY(MEAN_VOTE)
    return 0;
}

#define CHAIN_IN(format)                                                                           \
    static TARGET __attribute__((noinline)) int chain_in_##format(const program *p, int64_t start, \
                                                                  int64_t at, int64_t n) {         \
        return chain_in(p, start, at, n, format);                                                  \
    }
CHAIN_IN(F32) CHAIN_IN(F16) CHAIN_IN(BF16)

/* Says whether the tile is done. If not, no total has changed. */
KERNEL int run_chain(const program *p, int64_t start, int64_t at, int64_t n) {
    if (!p->chain || n % STRANDS) return 0;
    if (p->chain->format == BF16) return chain_in_BF16(p, start, at, n);
    return p->chain->format == F16 ? chain_in_F16(p, start, at, n) : chain_in_F32(p, start, at, n);
}
