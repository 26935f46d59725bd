// Kernels over several pixels or channels: pooling, bilinear resizing and the best class.

// Run a statement with `bytes`: the vector at `i` of each pixel of the window `w`.
#define FOR_EACH_PIXEL(...)                                                                       \
  for (ptrdiff_t y = 0; y < w.rows; y++) {                                                        \
    for (ptrdiff_t x = 0; x < w.columns; x++) {                                                   \
      const uint8x16_t bytes = load_first(input + y * w.row_stride + x * w.column_stride + i, n); \
      __VA_ARGS__;                                                                                \
    }                                                                                             \
  }

static void max_window(uint8_t *output, const uint8_t *input, const qnn_window *window) {
  WITH_WINDOW(window, FOR_EACH_VECTOR(w.channels, VECTOR_BYTES, {
                uint8x16_t highest = {0};
                FOR_EACH_PIXEL(highest = vmaxq_u8(highest, bytes));
                store_first(output + i, highest, n);
              }));
}

QNN_INLINE void flush_words(int32x4_t acc[4], int16x8_t partial[2]) {
  QNN_UNROLL for (int v = 0; v < 4; v++)
    acc[v] += half_as_sums(partial[v / 2], v % 2);
  partial[0] = partial[1] = vdupq_n_s16(0);
}

static void average_window(uint8_t *output, const uint8_t *input, const qnn_window *window,
                           const qnn_average *average) {
  const int32x4_t bias = vdupq_n_s32(average->bias);
  const float32x4_t multiplier = vdupq_n_f32(average->multiplier);
  const range_vectors range = broadcast_range(average->range);
  WITH_WINDOW(window, FOR_EACH_VECTOR(w.channels, VECTOR_BYTES, {
                int32x4_t acc[4] = {bias, bias, bias, bias};
                int16x8_t partial[2] = {0};
                unsigned pixels = 0;
                FOR_EACH_PIXEL({
                  partial[0] += half_as_words(bytes, 0), partial[1] += half_as_words(bytes, 1);
                  if (++pixels % 128 == 0) flush_words(acc, partial);  // 128 * 255 fits int16
                });
                flush_words(acc, partial);
                store_first(output + i, requantize(acc, multiplier, range), n);
              }));
}

QNN_INLINE int16x8_t blend(int16x8_t first, int16x8_t second, int16_t weight) {
  return first + vqrdmulhq_n_s16(second - first, weight);
}

QNN_INLINE int16x8_t load_with_fraction(const uint8_t *p, ptrdiff_t count) {
  return (int16x8_t)vshll_n_u8(vget_low_u8(load_first(p, count)), 7);
}

static void blend_pixels(int16_t *output, const uint8_t *input, const qnn_blend *blends,
                         ptrdiff_t pixels, ptrdiff_t channels) {
  for (; pixels > 0; pixels--, output += channels) {
    const qnn_blend b = *blends++;
    FOR_EACH_VECTOR(channels, VECTOR_BYTES / 2, {
      vst1q_s16(output + i, blend(load_with_fraction(input + b.first + i, n),
                                  load_with_fraction(input + b.second + i, n), b.weight));
    });
  }
}

static void blend_rows(uint8_t *output, const int16_t *first, const int16_t *second, int weight,
                       ptrdiff_t count, const qnn_average *average) {
  const int16x8_t bias = vdupq_n_s16(average->bias);
  const float32x4_t multiplier = vdupq_n_f32(average->multiplier);
  const range_vectors range = broadcast_range(average->range);
  FOR_EACH_VECTOR(count, VECTOR_BYTES, {
    int32x4_t sums[4];
    QNN_UNROLL for (int v = 0; v < 4; v++) {
      const ptrdiff_t at = i + v / 2 * 8;
      sums[v] =
          half_as_sums(blend(vld1q_s16(first + at), vld1q_s16(second + at), weight) + bias, v % 2);
    }
    store_first(output + i, requantize(sums, multiplier, range), n);
  });
}

// One pass finds the maximum, and a second stops at the first vector that holds it.
static void arg_max(int64_t *output, const uint8_t *input, ptrdiff_t rows, ptrdiff_t count) {
  const ptrdiff_t last = (count - 1) & -VECTOR_BYTES;
  const uint8x16_t in_row = ~bytes_from(count - last);
  for (; rows > 0; rows--, input += count) {
    uint8x16_t highest = vld1q_u8(input + last) & in_row;
    ptrdiff_t i = 0;
    for (; i < last; i += VECTOR_BYTES) highest = vmaxq_u8(highest, vld1q_u8(input + i));
    highest = vdupq_n_u8(vmaxvq_u8(highest));
    uint64_t found;  // four bits for each byte
    for (i = 0;; i += VECTOR_BYTES) {
      const uint16x8_t equal = (uint16x8_t)vceqq_u8(vld1q_u8(input + i), highest);
      if ((found = (uint64_t)vshrn_n_u16(equal, 4))) break;
    }
    *output++ = i + __builtin_ctzll(found) / 4;
  }
}
