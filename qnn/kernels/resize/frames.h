// Filtering a camera frame down, or up: first between rows, then along one. Each product is rounded
// before it is added, in the order of the taps, so that NumPy can compute the very same.

QNN_INLINE void filter_strip(float *line, const uint8_t *input, ptrdiff_t stride,
                             const float *weights, ptrdiff_t taps, int vectors, ptrdiff_t lanes) {
  floats sums[8] = {0};
  for (ptrdiff_t tap = 0; tap < taps; tap++, input += stride) {
    QNN_UNROLL for (int v = 0; v < vectors; v++) {
      sums[v] += weights[tap] * to_floats(load_bytes(input + v * FLOAT_LANES, lanes));
    }
  }
  QNN_UNROLL for (int v = 0; v < vectors; v++)
    store_some(line + v * FLOAT_LANES, sums[v], lanes);
}

static void filter_rows(float *line, const uint8_t *input, ptrdiff_t stride, ptrdiff_t count,
                        const qnn_taps *rows, ptrdiff_t y) {
  const ptrdiff_t taps = rows->count, strip = 8 * FLOAT_LANES, whole = count - count % strip;
  const float *weights = rows->weights + y * taps;
  input += rows->starts[y] * stride;
  for (ptrdiff_t i = 0; i < whole; i += strip)
    filter_strip(line + i, input + i, stride, weights, taps, 8, FLOAT_LANES);
  line += whole, input += whole, count -= whole;
  FOR_EACH_VECTOR(count, FLOAT_LANES,
                  filter_strip(line + i, input + i, stride, weights, taps, 1, n))
}

typedef float float_pixel __attribute__((vector_size(16)));
typedef int32_t int_pixel __attribute__((vector_size(16)));

// Several pixels at once, since each one's additions wait for each other.
QNN_INLINE void filter_some_pixels(int32_t *output, const float *line, ptrdiff_t pitch,
                                   const qnn_taps *columns, ptrdiff_t x, int pixels) {
  const ptrdiff_t taps = columns->count;
  const float *weights = columns->weights + x * taps;
  float_pixel sums[4] = {0}, pixel;
  for (ptrdiff_t tap = 0; tap < taps; tap++, line += pitch) {
    QNN_UNROLL for (int p = 0; p < pixels; p++) {
      memcpy(&pixel, line + columns->starts[x + p] * pitch, sizeof pixel);
      sums[p] += weights[p * taps + tap] * pixel;
    }
  }
  QNN_UNROLL for (int p = 0; p < pixels; p++) {
    // Beside 1.5 * 2^23 a float has no bits left for a fraction.
    int_pixel whole = (int_pixel)(sums[p] + 0x1.8p23f) - 0x4b400000;
    whole = ((whole & (whole > 0)) | (whole > 255)) & 255;
    memcpy(output + 4 * (x + p), &whole, sizeof whole);
  }
}

static void filter_pixels(int32_t *output, const float *line, ptrdiff_t pitch, ptrdiff_t pixels,
                          const qnn_taps *columns) {
  ptrdiff_t x = 0;
  for (; x + 4 <= pixels; x += 4) filter_some_pixels(output, line, pitch, columns, x, 4);
  for (; x < pixels; x++) filter_some_pixels(output, line, pitch, columns, x, 1);
}
