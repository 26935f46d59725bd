// One output pixel of max and average pooling.

QNN_INLINE void max_of(uint8_t *output, const uint8_t *input, const qnn_window w) {
  FOR_EACH_VECTOR(w.channels, VECTOR_BYTES, {
    vec highest = ZERO;
    for (ptrdiff_t y = 0; y < w.rows; y++) {
      const uint8_t *pixel = input + y * w.row_stride + i;
      for (ptrdiff_t x = 0; x < w.columns; x++, pixel += w.column_stride) {
        highest = V(max_epu8)(highest, load_row(pixel, n));
      }
    }
    store_row(output + i, highest, n);
  });
}

QNN_INLINE void flush_words(vec acc[4], vec partial[2]) {
  QNN_UNROLL for (int half = 0; half < 2; half++) {
    acc[2 * half] = V(add_epi32)(acc[2 * half], V(unpacklo_epi16)(partial[half], ZERO));
    acc[2 * half + 1] = V(add_epi32)(acc[2 * half + 1], V(unpackhi_epi16)(partial[half], ZERO));
    partial[half] = ZERO;
  }
}

// Add the first `count` channels of every pixel to sums, in the order that `narrow` undoes.
QNN_INLINE void add_window(vec acc[4], const uint8_t *input, const qnn_window w, ptrdiff_t count) {
  vec partial[2] = {0};
  uint8_t pending = 0;  // wraps after 256 pixels, before a 16-bit sum can
  for (ptrdiff_t y = 0; y < w.rows; y++) {
    const uint8_t *pixel = input + y * w.row_stride;
    for (ptrdiff_t x = 0; x < w.columns; x++, pixel += w.column_stride) {
      const vec bytes = load_row(pixel, count);
      partial[0] = V(add_epi16)(partial[0], half_as_words(bytes, 0));
      partial[1] = V(add_epi16)(partial[1], half_as_words(bytes, 1));
      if (++pending == 0) flush_words(acc, partial);
    }
  }
  flush_words(acc, partial);
}

QNN_INLINE void average_of(uint8_t *output, const uint8_t *input, const qnn_window w,
                           const qnn_average *average) {
  const floats multiplier = V(set1_ps)(average->multiplier);
  const range_vectors range = broadcast_range(average->range);
  FOR_EACH_VECTOR(w.channels, VECTOR_BYTES, {
    vec acc[4];
    QNN_UNROLL for (int v = 0; v < 4; v++)
      acc[v] = V(set1_epi32)(average->bias);
    add_window(acc, input + i, w, n);
    QNN_UNROLL for (int v = 0; v < 4; v++)
      acc[v] = rescale(acc[v], multiplier);
    store_row(output + i, narrow(acc, range), n);
  });
}

// A large window of few, contiguous channels: each vector takes several pixels.
static void average_of_narrow_pixels(uint8_t *output, const uint8_t *input, const qnn_window w,
                                     const qnn_average *average) {
  const ptrdiff_t together = VECTOR_BYTES / w.channels, bytes = together * w.channels;
  const ptrdiff_t whole = w.columns / together, rest = w.columns % together * w.channels;
  vec acc[4] = {0};
  add_window(acc, input, (qnn_window){w.rows, whole, bytes, w.row_stride, bytes}, bytes);
  if (rest)
    add_window(acc, input + whole * bytes, (qnn_window){w.rows, 1, rest, w.row_stride}, rest);
  int32_t sums[4][LANES];
  memcpy(sums, acc, sizeof sums);
  for (ptrdiff_t c = 0; c < w.channels; c++) {
    int32_t sum = average->bias;
    for (size_t i = c; i < (size_t)bytes; i += w.channels)
      sum += sums[i / 4 % 4][i / 16 * 4 + i % 4];
    output[c] = round_to_byte((float)sum * average->multiplier, average->range);
  }
}

static void max_window(uint8_t *output, const uint8_t *input, const qnn_window *window) {
  WITH_WINDOW(window, max_of(output, input, w));
}

static void average_window(uint8_t *output, const uint8_t *input, const qnn_window *window,
                           const qnn_average *average) {
  const bool is_narrow = window->channels <= VECTOR_BYTES / 2;
  if (is_narrow && window->column_stride == window->channels && window->columns >= 64) {
    average_of_narrow_pixels(output, input, *window, average);
    return;
  }
  WITH_WINDOW(window, average_of(output, input, w, average));
}
