// The depthwise tile: a strip of bytes that slides down the rows.
//
// Interleaving the taps of a kernel row fills the lanes of the dot product, and all the output rows
// that read an input row share its interleaving. Where a row has one tap too many for that, the
// last column's taps are interleaved with each other instead, down the rows.

// Everything in a `depthwise_form` is a constant of the compiled loop.
typedef struct {
  int element, height, stride;
  bool square;  // a row has `height` taps, which stay in registers; otherwise any number
  // A word strip is half a vector of bytes, so that AVX2 has the registers for its sums.
  int depth, vectors;
  bool zips_column;
  bool edge;           // the strip may read padded columns, be short, or give floats
  bool has_real_rows;  // so that none is checked for padding
} depthwise_form;

#define EACH_VECTOR(f) QNN_UNROLL for (int v = 0; v < f.vectors; v++)

typedef struct {
  vec weights[3][5][4];  // of a square kernel: [group][row][vector]
  vec bias[4];
  floats multiplier[4];
  const vec *listed;  // the weights of any other
} depthwise_block;

// acc[k] belongs to the kth output row that is not yet stored.
typedef struct {
  vec acc[5][4], column[4];
  ptrdiff_t offsets[5];
  byte_mask inside[5];
  const uint8_t *input;
  uint8_t *output;
  ptrdiff_t start, y;
  bool at_border;
} depthwise_strip;

QNN_INLINE void load_block(depthwise_block *b, const qnn_depthwise_args *args, ptrdiff_t phase,
                           const depthwise_form f) {
  const int depth = f.depth, groups = (f.height + depth - 1) / depth;
  b->listed = (const vec *)(args->weights + 4 * phase * args->groups * f.height);
  EACH_VECTOR(f) {
    b->bias[v] = load(args->requantization.bias + phase + v * LANES);
    b->multiplier[v] = V(loadu_ps)(args->requantization.multiplier + phase + v * LANES);
    QNN_UNROLL for (int i = 0; i < f.square * groups * f.height; i++) {
      const int group = i / f.height, row = i % f.height;
      vec w = b->listed[i * f.vectors + v];
      if (f.zips_column && group == groups - 1) {  // this row's weight last, after those above it
        w = V(slli_epi32)(w, 32 - 32 / depth);
        if (row) w |= V(srli_epi32)(b->weights[group][row - 1][v], 32 / depth);
      }
      b->weights[group][row][v] = w;
    }
  }
}

QNN_INLINE void locate_taps(depthwise_strip *s, const qnn_tap *taps, const int count,
                            const depthwise_form f) {
  QNN_UNROLL for (int t = 0; t < count; t++) {
    const int size = f.element == QNN_WORDS ? 2 : 1;
    s->offsets[t] = taps[t].offset;
    if (!s->at_border) continue;
    s->inside[t] =
        bytes_between(size * (taps[t].begin - s->start), size * (taps[t].end - s->start));
  }
}

QNN_INLINE void load_taps(vec *x, const qnn_depthwise_args *args, const depthwise_strip *s,
                          const int count, const depthwise_form f) {
  const bool words = f.element == QNN_WORDS;
  const vec padding = words ? V(set1_epi16)(args->padding) : V(set1_epi8)(args->padding);
  if (!f.has_real_rows && __builtin_expect((size_t)s->y >= (size_t)args->input_rows, 0)) {
    QNN_UNROLL for (int t = 0; t < count; t++)
      x[t] = padding;
    return;
  }
  QNN_UNROLL for (int t = 0; t < count; t++) {
    x[t] = words ? load_bytes_as_words(s->input + s->offsets[t]) : load(s->input + s->offsets[t]);
  }
  QNN_UNROLL for (int t = 0; t < count; t++) {
    if (s->at_border) x[t] = select_bytes(padding, x[t], s->inside[t]);
  }
}

// Return vector `v` of the interleaved taps.
QNN_INLINE vec zip_taps(const vec *x, const int v, const depthwise_form f) {
  vec first = x[0], second = x[1];
  if (f.element == QNN_BYTES) {
    first = v < 2 ? V(unpacklo_epi8)(x[0], x[1]) : V(unpackhi_epi8)(x[0], x[1]);
    second = v < 2 ? V(unpacklo_epi8)(x[2], x[3]) : V(unpackhi_epi8)(x[2], x[3]);
  }
  return v % 2 ? V(unpackhi_epi16)(first, second) : V(unpacklo_epi16)(first, second);
}

// Take in the next input row, which is row `t` of acc[0]'s window and an earlier one of the
// others'.
#define EACH_WINDOW(t, f) QNN_UNROLL for (int k = 0, row = t; row >= 0; k++, row -= f.stride)

QNN_INLINE void take_square_row(const qnn_depthwise_args *args, const depthwise_block *b,
                                depthwise_strip *s, const int t, const depthwise_form f) {
  const int depth = f.depth, across = f.zips_column ? f.height / depth : 1;
  vec x[5];
  load_taps(x, args, s, f.height, f);
  if (f.height == 3) x[3] = x[2];
  QNN_UNROLL for (int i = 0; i < depth; i++)
    s->column[i] = i + 1 < depth ? s->column[i + 1] : x[f.height - 1];
  EACH_VECTOR(f) {
    QNN_UNROLL for (int g = 0; g < across + f.zips_column; g++) {
      const vec zipped = zip_taps(g < across ? x + g * depth : s->column, v, f);
      EACH_WINDOW(t, f) {
        if (g == across && row % depth) continue;
        s->acc[k][v] = dot_anywhere(s->acc[k][v], zipped, &b->weights[g][row][v], f.element);
      }
    }
  }
}

QNN_INLINE void take_listed_row(const qnn_depthwise_args *args, const depthwise_block *b,
                                depthwise_strip *s, const int t, const depthwise_form f) {
  ptrdiff_t g = 0;
  do {
    vec x[4];
    locate_taps(s, args->taps + g * f.depth, f.depth, f);
    load_taps(x, args, s, f.depth, f);
    EACH_VECTOR(f) {
      const vec zipped = zip_taps(x, v, f), *w = b->listed + g * f.height * f.vectors + v;
      EACH_WINDOW(t, f)
      s->acc[k][v] = dot_anywhere(s->acc[k][v], zipped, w + row * f.vectors, f.element);
    }
  } while (++g < args->groups);
}

QNN_INLINE void take_row(const qnn_depthwise_args *args, const depthwise_block *b,
                         depthwise_strip *s, const int t, const depthwise_form f) {
  if (t % f.stride == 0) EACH_VECTOR(f) s->acc[t / f.stride][v] = b->bias[v];
  if (f.square) {
    take_square_row(args, b, s, t, f);
  } else {
    take_listed_row(args, b, s, t, f);
  }
  s->y++, s->input += args->input_pitch;
}

QNN_INLINE void store_strip_floats(uint8_t *output, vec *real, ptrdiff_t count, const int vectors) {
  if (vectors == 4) zip_lanes(real, real + 2), zip_lanes(real + 1, real + 3);
  QNN_UNROLL for (int v = 0; v < vectors; v++, count -= LANES) {
    if (v % 2 == 0) zip_lanes(real + v, real + v + 1);
    if (count > 0) store_lanes(output + v * VECTOR_BYTES, real[v], at_most(count, LANES));
  }
}

QNN_INLINE void store_strip(uint8_t *output, const vec *acc, ptrdiff_t count, qnn_result result,
                            const depthwise_block *b, const range_vectors *range,
                            const depthwise_form f) {
  vec scaled[4];
  range_vectors own = *range;
  if (f.edge && __builtin_expect(result == QNN_TO_FLOATS, 0)) {
    EACH_VECTOR(f) scaled[v] = (vec)(V(cvtepi32_ps)(acc[v]) * b->multiplier[v]);
    store_strip_floats(output, scaled, count, f.vectors);
    return;
  }
  if ((own.saturation_suffices = result == QNN_TO_RECTIFIED)) {
    EACH_VECTOR(f) scaled[v] = scale_rectified(acc[v], b->multiplier[v]);
  } else {
    EACH_VECTOR(f) scaled[v] = scale(acc[v], b->multiplier[v]);
  }
  if (f.vectors == 4) {
    store_first(output, narrow(scaled, own), count);
  } else {
    scaled[2] = scaled[0], scaled[3] = scaled[1];
    store_piece(output, even_spans(narrow(scaled, own)), 0, 2, count);
  }
}

QNN_INLINE void finish_row(const qnn_depthwise_args *args, const depthwise_block *b,
                           const range_vectors *range, depthwise_strip *s, ptrdiff_t count,
                           qnn_result result, const depthwise_form f) {
  QNN_UNROLL for (int t = f.height - f.stride; t < f.height; t++)
    take_row(args, b, s, t, f);
  store_strip(s->output, s->acc[0], count, result, b, range, f);
  QNN_UNROLL for (int k = 0; k < (f.height - 1) / f.stride; k++)
    EACH_VECTOR(f) s->acc[k][v] = s->acc[k + 1][v];
  s->output += args->output_pitch;
}

QNN_INLINE void slide_strip(const qnn_depthwise_args *args, const depthwise_block *b,
                            const range_vectors *range, const uint8_t *top, ptrdiff_t start,
                            ptrdiff_t count, bool at_border, const depthwise_form f) {
  const qnn_result result = args->requantization.result;
  depthwise_strip s = {.input = top, .start = start, .y = args->first_row, .at_border = at_border};
  s.output = args->output + start * result_bytes(result);
  if (f.square) locate_taps(&s, args->taps, f.height, f);
  QNN_UNROLL for (int t = 0; t < f.height - f.stride; t++)
    take_row(args, b, &s, t, f);
  ptrdiff_t rows = args->rows;
  // Three rows bring the sums back to the registers that they started in, so none is copied.
  if (!f.edge && f.height == 3 && f.stride == 1 && result == QNN_TO_RECTIFIED && s.y >= 0) {
    depthwise_form inside = f;
    inside.has_real_rows = true;
    for (; rows >= 3 && s.y + 3 <= args->input_rows; rows -= 3) {
      QNN_UNROLL for (int i = 0; i < 3; i++)
        finish_row(args, b, range, &s, count, QNN_TO_RECTIFIED, inside);
    }
  }
  for (; rows; rows--) finish_row(args, b, range, &s, count, result, f);
}

QNN_INLINE void depthwise_strips(const qnn_depthwise_args *shared, const int element,
                                 const int height, const int stride, const bool square) {
  const int depth = element == QNN_WORDS ? 2 : 4;
  const bool zips_column = square && height % depth == 1;
  const depthwise_form inner = {element, height, stride, square, depth, depth, zips_column, false};
  const depthwise_form edge = {element, height, stride, square, depth, depth, zips_column, true};
  const qnn_depthwise_args args = *shared;  // a copy, which no store of bytes can alias
  const range_vectors range = broadcast_range(args.requantization.range);
  const ptrdiff_t width = inner.vectors * LANES;
  const bool has_inner = square && args.requantization.result != QNN_TO_FLOATS;
  for (ptrdiff_t phase = 0; phase < args.period; phase += width) {
    const uint8_t *top = args.input + args.first_row * args.input_pitch + phase;
    depthwise_block b;
    load_block(&b, &args, phase, inner);
    for (ptrdiff_t start = phase; start < args.length; start += args.period) {
      const ptrdiff_t count = at_most(at_most(args.length - start, args.period - phase), width);
      const bool at_border = start < args.inner_begin || start + count > args.inner_end;
      if (has_inner && !at_border && (VECTOR_BYTES == 64 || count == width)) {
        slide_strip(&args, &b, &range, top, start, VECTOR_BYTES == 64 ? count : width, false,
                    inner);
      } else {
        slide_strip(&args, &b, &range, top, start, count, square || at_border, edge);
      }
      top += args.input_period;
    }
  }
}

// Each form is a function of its own, as for the matrix tile.
#define DEPTHWISE_FORM(name, element, height, stride, square)            \
  static __attribute__((noinline)) void name##_##height##stride##square( \
      const qnn_depthwise_args *args) {                                  \
    depthwise_strips(args, element, height, stride, square);             \
  }
#define DEPTHWISE_CASE(name, element, height, stride, square) \
  case height##stride##square: name##_##height##stride##square(args); break;
#define EACH_FORM(X, ...) \
  X(__VA_ARGS__, 1, 1, 0) \
  X(__VA_ARGS__, 3, 1, 0) \
  X(__VA_ARGS__, 3, 2, 0) \
  X(__VA_ARGS__, 5, 1, 0) \
  X(__VA_ARGS__, 5, 2, 0) \
  X(__VA_ARGS__, 3, 1, 1) X(__VA_ARGS__, 3, 2, 1) X(__VA_ARGS__, 5, 1, 1) X(__VA_ARGS__, 5, 2, 1)
#define DEPTHWISE(name, element)                                             \
  EACH_FORM(DEPTHWISE_FORM, name, element)                                   \
  static void name(const qnn_depthwise_args *args) {                         \
    const bool square = args->height > 1 && args->tap_count == args->height; \
    switch (100 * args->height + 10 * args->stride + square) {               \
      EACH_FORM(DEPTHWISE_CASE, name, element)                               \
    }                                                                        \
  }

DEPTHWISE(depthwise_words, QNN_WORDS)
#if VNNI
DEPTHWISE(depthwise_bytes, QNN_BYTES)
#endif
