// The float matrix tile: each input is broadcast, and multiplies a few vectors of weights.

#define STRIP_VECTORS (FLOAT_REGISTERS / 8)
#define STRIP_COLUMNS (STRIP_VECTORS * FLOAT_LANES)
#define PANEL_VECTORS (QNN_FLOAT_PANEL / FLOAT_LANES)
// Two pipes with a latency of four cycles need eight sums, so narrower tiles are taller.
#ifdef FLOATS_portable
#define WIDE_ROWS 2
#define NARROW_ROWS 2
#else
#define WIDE_ROWS 6
#define NARROW_ROWS 8
#endif
#define TILE_ROWS(vectors) ((vectors) == STRIP_VECTORS ? WIDE_ROWS : NARROW_ROWS)

typedef struct {
  const uint8_t *weights;
  ptrdiff_t column, last_lanes;  // the first column, and those of the last vector
  ptrdiff_t step, strip_step;    // to the weights of the next input, and of the next strip
  uintptr_t ahead, ahead_step;   // what to prefetch, and how fast
} strip;

QNN_INLINE floats only_lanes(lane_mask mask, floats x) {
#if FLOAT_LANES == 16
  return choose(mask, x, splat(0));
#else
  return (floats)(mask & (ints)x);
#endif
}

#define EACH_SUM                                       \
  QNN_UNROLL for (int r = 0; r < rows; r++) QNN_UNROLL \
    for (int v = 0; v < vectors; v++)

QNN_INLINE void add_products(floats acc[][PANEL_VECTORS], const qnn_float_gemm_args *a, strip *s,
                             ptrdiff_t row, const int rows, const int vectors) {
  const uint8_t *input[NARROW_ROWS];
  QNN_UNROLL for (int r = 0; r < rows; r++)
    input[r] = a->input + a->input_rows[row + r];
  const uint8_t *weights = s->weights;
  const ptrdiff_t step = s->step, ahead_step = s->ahead_step;
  uintptr_t ahead = s->ahead;
  for (ptrdiff_t run = 0; run < a->run_count; run++) {
    if (a->zero_runs >> (run & 31) & 1) {
      weights += a->run_length * step;
      continue;
    }
    const ptrdiff_t end = a->run_offsets[run] + 4 * a->run_length;
    for (ptrdiff_t k = a->run_offsets[run]; k != end; k += 4, weights += step) {
      floats w[PANEL_VECTORS];
      QNN_UNROLL for (int v = 0; v < vectors; v++) {
        w[v] = load_floats(weights + v / STRIP_VECTORS * s->strip_step +
                           v % STRIP_VECTORS * VECTOR_BYTES);
      }
      if (rows > 2) {
        __builtin_prefetch((const void *)ahead, 0, 2);
        if (vectors * FLOAT_LANES > 32) __builtin_prefetch((const void *)(ahead + 64), 0, 2);
        ahead += ahead_step;
      }
      EACH_SUM acc[r][v] = fused(load_splat(input[r] + k), w[v], acc[r][v]);
    }
  }
  s->ahead = ahead;
}

// Return whether any finished sum is NaN. Looking is cheaper than making each one canonical.
QNN_INLINE bool multiply_tile(const qnn_float_gemm_args *a, strip *s, ptrdiff_t row, const int rows,
                              const int vectors) {
  floats acc[NARROW_ROWS][PANEL_VECTORS];
#define LANES_OF(v) (v < vectors - 1 ? FLOAT_LANES : s->last_lanes)
  if (__builtin_expect(a->bias != NULL, 1)) {
    EACH_SUM acc[r][v] = load_floats(a->bias + s->column + v * FLOAT_LANES);
  } else {
    const uint8_t *const sums = a->output + 4 * s->column;
    EACH_SUM acc[r][v] = load_some(sums + a->output_rows[row + r] + v * VECTOR_BYTES, LANES_OF(v));
  }
  add_products(acc, a, s, row, rows, vectors);
  // What follows loads its arguments afresh, and so takes no registers from the loop.
  __asm__("" : "+r"(a), "+r"(s), "+r"(row));

  lane_mask nans = {0};
  if (a->bounds) {
    if (a->addend) {
      QNN_UNROLL for (int v = 0; v < vectors; v++) {
        const ptrdiff_t column = s->column + v * FLOAT_LANES, rest = a->addend_columns - column;
        const lane_mask real = first_lanes(rest > 0 ? at_most(rest, FLOAT_LANES) : 0);
        const uint8_t *addend = a->addend + row * a->addend_stride + (rest > 0 ? 4 * column : 0);
        QNN_UNROLL for (int r = 0; r < rows; r++, addend += a->addend_stride)
          acc[r][v] += only_lanes(real, load_floats(addend));
      }
    }
    if (a->slopes) {
      EACH_SUM {
        const floats sloped = acc[r][v] * load_floats(a->slopes + s->column + v * FLOAT_LANES);
        acc[r][v] = choose(is_less(acc[r][v], splat(0)), sloped, acc[r][v]);
      }
    }
    QNN_UNROLL for (int i = 0; i < rows * vectors; i += 2) {
      const int j = i + 1 < rows * vectors ? i + 1 : i;
      nans = with_nans(nans, acc[i / vectors][i % vectors], acc[j / vectors][j % vectors]);
    }
    if (a->bounds->low > -INFINITE) {
      const floats low = splat(a->bounds->low);
      EACH_SUM acc[r][v] = greater(low, acc[r][v]);
    }
    if (a->bounds->high < INFINITE) {
      const floats high = splat(a->bounds->high);
      EACH_SUM acc[r][v] = lesser(high, acc[r][v]);
    }
  }
  uint8_t *const output = a->output + 4 * s->column, *outputs[NARROW_ROWS];
  const ptrdiff_t last_lanes = s->last_lanes;
  QNN_UNROLL for (int r = 0; r < rows; r++)
    outputs[r] = output + a->output_rows[row + r];
  if (last_lanes == FLOAT_LANES) {
    EACH_SUM store_floats(outputs[r] + v * VECTOR_BYTES, acc[r][v]);
  } else {
    EACH_SUM store_some(outputs[r] + v * VECTOR_BYTES, acc[r][v],
                        v < vectors - 1 ? FLOAT_LANES : last_lanes);
  }
  return any_lane(nans);
#undef LANES_OF
}
#undef EACH_SUM

// Each shape is a function: inlined, its inner loop would lose registers to the loops around it.
typedef bool (*tile_function)(const qnn_float_gemm_args *, strip *, ptrdiff_t row);
#define DEFINE_TILE(rows, vectors)                                                             \
  static bool tile_##rows##x##vectors(const qnn_float_gemm_args *a, strip *s, ptrdiff_t row) { \
    return vectors <= STRIP_VECTORS && rows <= TILE_ROWS(vectors) &&                           \
           multiply_tile(a, s, row, rows, vectors);                                            \
  }
#define NAME_TILE(rows, vectors) [vectors - 1][rows - 1] = tile_##rows##x##vectors,
#define EACH_HEIGHT(X, v) X(1, v) X(2, v) X(3, v) X(4, v) X(5, v) X(6, v) X(7, v) X(8, v)
#define EACH_TILE(X) EACH_HEIGHT(X, 1) EACH_HEIGHT(X, 2) EACH_HEIGHT(X, 3) EACH_HEIGHT(X, 4)
EACH_TILE(DEFINE_TILE)
static const tile_function tiles[4][8] = {EACH_TILE(NAME_TILE)};

// Spread the streams over the block's tiles, of which each serves one stream.
QNN_INLINE void set_pace(const qnn_float_gemm_args *a, qnn_streams *streams) {
  ptrdiff_t bytes = 0;
  for (ptrdiff_t i = 0; i < streams->count; i++) bytes += streams->end[i] - streams->next[i];
  const ptrdiff_t strips = (streams->columns + STRIP_COLUMNS - 1) / STRIP_COLUMNS;
  const ptrdiff_t tiles = a->rows / NARROW_ROWS * strips - streams->count / 2;
  streams->pace = bytes / (tiles > 1 ? tiles : 1) + 1;
}

QNN_INLINE void take_stream(const qnn_float_gemm_args *a, strip *s, float per_input) {
  qnn_streams *streams = a->streams;
  const ptrdiff_t i = streams->current;
  s->ahead_step = 0;
  if (i == streams->count) return;
  const ptrdiff_t bytes = at_most(streams->end[i] - streams->next[i], streams->pace);
  s->ahead = streams->next[i];
  s->ahead_step = (ptrdiff_t)(bytes * per_input) + 1;
  streams->next[i] += bytes;
  streams->current += streams->next[i] == streams->end[i];
}

QNN_INLINE bool multiply_strip(const qnn_float_gemm_args *a, strip *s, int vectors) {
  const int most = TILE_ROWS(vectors);
  const float per_input = a->streams ? 1.f / a->depth : 0;
  bool any_nan = false;
  for (ptrdiff_t row = 0, rows; row < a->rows; row += rows) {
    // The last two tiles share their rows: a very short one would wait for its own sums.
    rows = a->rows - row;
    rows = rows >= most + most / 2 ? most : rows > most ? (rows + 1) / 2 : rows;
    if (a->streams) take_stream(a, s, per_input);
    any_nan |= tiles[vectors - 1][rows - 1](a, s, row);
  }
  return any_nan;
}

static void make_canonical(const qnn_float_gemm_args *a) {
  for (ptrdiff_t row = 0; row < a->rows; row++) {
    uint8_t *output = a->output + a->output_rows[row];
    FOR_EACH_VECTOR(a->columns, FLOAT_LANES,
                    store_some(output + 4 * i, canonical(load_some(output + 4 * i, n)), n));
  }
}

QNN_INLINE strip strip_at(const qnn_float_gemm_args *a, ptrdiff_t column, ptrdiff_t vectors) {
  strip s = {.column = column};
  s.last_lanes = at_most(a->columns - column - (vectors - 1) * FLOAT_LANES, FLOAT_LANES);
  s.step = a->weight_stride ? a->weight_stride : at_most(vectors, STRIP_VECTORS) * VECTOR_BYTES;
  s.strip_step = 4 * STRIP_COLUMNS * (a->weight_stride ? 1 : a->depth);
  s.weights = a->weights + column / STRIP_COLUMNS * s.strip_step + a->first_input * s.step;
  s.ahead = (uintptr_t)s.weights;
  if (a->prefetches) {
    // Next come the same inputs of the next strip, or the next inputs of the first, or a new panel.
    const ptrdiff_t end = a->first_input + a->run_count * a->run_length;
    s.ahead = column + STRIP_COLUMNS < a->columns ? s.ahead + s.strip_step
              : end < a->depth                    ? (uintptr_t)a->weights + end * s.step
                                                  : s.ahead + (end - a->first_input) * s.step;
    s.ahead_step = (uint32_t)(s.step * WIDE_ROWS + a->rows - 1) / (uint32_t)a->rows;
  }
  return s;
}

static void float_gemm(const qnn_float_gemm_args *a) {
  bool any_nan = false;
  ptrdiff_t column = 0;
  if (a->streams && !a->streams->pace) set_pace(a, a->streams);
  // One row has enough sums to keep up with memory only across several strips.
  if (PANEL_VECTORS > STRIP_VECTORS && a->rows == 1) {
    for (; column + QNN_FLOAT_PANEL <= a->columns; column += QNN_FLOAT_PANEL) {
      strip s = strip_at(a, column, PANEL_VECTORS);
      any_nan |= multiply_tile(a, &s, 0, 1, PANEL_VECTORS);
    }
  }
  for (; column < a->columns; column += STRIP_COLUMNS) {
    const int vectors = (at_most(a->columns - column, STRIP_COLUMNS) - 1) / FLOAT_LANES + 1;
    strip s = strip_at(a, column, vectors);
    any_nan |= multiply_strip(a, &s, vectors);
  }
  if (any_nan) make_canonical(a);
}
