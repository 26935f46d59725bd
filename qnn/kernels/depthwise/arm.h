// The depthwise tile: one vector of bytes in up to four output rows, which share their input rows.
//
// For byte weights the including file defines CENTRE and dot(acc, x, w), which adds to each lane
// the dot product of its four bytes.

#define TAPS (ELEMENT == QNN_WORDS ? 1 : 4)
#define WEIGHT_BYTES (ELEMENT == QNN_WORDS ? 2 : 4)  // of one output byte, in one row of a group
#define DEPTHWISE_ROWS 4

#ifndef CENTRE
QNN_INLINE void spread_taps(uint8x16_t x[4]) {
  x[1] = (uint8x16_t)half_as_words(x[0], 1), x[0] = (uint8x16_t)half_as_words(x[0], 0);
}

QNN_INLINE void add_taps(int32x4_t acc[4], const uint8x16_t x[4], const uint8_t *weights) {
  add_products(acc, (int16x8_t)x[0], (int16x8_t)vld1q_u8(weights));
  add_products(acc + 2, (int16x8_t)x[1], (int16x8_t)vld1q_u8(weights + VECTOR_BYTES));
}
#else
// Gather the four taps of each output byte in a lane.
QNN_INLINE void spread_taps(uint8x16_t x[4]) {
  const uint8x16x2_t even = vzipq_u8(x[0] ^ CENTRE, x[2] ^ CENTRE);
  const uint8x16x2_t odd = vzipq_u8(x[1] ^ CENTRE, x[3] ^ CENTRE);
  QNN_UNROLL for (int half = 0; half < 2; half++) {
    x[2 * half] = vzip1q_u8(even.val[half], odd.val[half]);
    x[2 * half + 1] = vzip2q_u8(even.val[half], odd.val[half]);
  }
}

QNN_INLINE void add_taps(int32x4_t acc[4], const uint8x16_t x[4], const uint8_t *weights) {
  QNN_UNROLL for (int v = 0; v < 4; v++)
    acc[v] = dot(acc[v], x[v], (int8x16_t)vld1q_u8(weights + v * VECTOR_BYTES));
}
#endif

// `count` output bytes from `start` on, which is `phase` bytes into a period that reads `source`.
typedef struct {
  ptrdiff_t start, count, phase, source;
} depthwise_strip;

QNN_INLINE void depthwise_tile(const qnn_depthwise_args *args, ptrdiff_t first, depthwise_strip s,
                               const int rows, const int height, const int stride) {
  const ptrdiff_t top = args->first_row + first * stride;
  const bool at_border = s.start < args->inner_begin || s.start + s.count > args->inner_end;
  const uint8x16_t padding = vdupq_n_u8(args->padding);
  const uint8_t *weights = args->weights + s.phase * args->groups * height * WEIGHT_BYTES;
  int32x4_t acc[DEPTHWISE_ROWS][4];
  QNN_UNROLL for (int i = 0; i < 4 * rows; i++)
    acc[i / 4][i % 4] = vld1q_s32(args->requantization.bias + s.phase + i % 4 * LANES);

  const qnn_tap *taps = args->taps, *const last_tap = taps + args->groups * TAPS;
  do {
    uint8x16_t inside[TAPS] = {0};
    QNN_UNROLL for (int t = 0; t < TAPS; t++) {
      if (!at_border) break;
      inside[t] = bytes_from(taps[t].begin - s.start) & ~bytes_from(taps[t].end - s.start);
    }
    const uint8_t *input = args->input + top * args->input_pitch + s.source + s.phase;
    size_t input_row = top;
    QNN_UNROLL for (int y = 0; y < (rows - 1) * stride + height; y++) {
      uint8x16_t x[4] = {padding, padding, padding, padding};
      if (height == 1 || __builtin_expect(input_row < (size_t)args->input_rows, 1)) {
        QNN_UNROLL for (int t = 0; t < TAPS; t++)
          x[t] = vld1q_u8(input + taps[t].offset);
        if (__builtin_expect(at_border, 0)) {
          QNN_UNROLL for (int t = 0; t < TAPS; t++)
            x[t] = vbslq_u8(inside[t], x[t], padding);
        }
      }
      spread_taps(x);
      input += args->input_pitch, input_row++;
      // Hide what the rows have in common, or the compiler keeps more of it than registers hold.
      __asm__ volatile("" : "+r"(input), "+r"(input_row));
      if (height * WEIGHT_BYTES > 6) __asm__ volatile("" : "+r"(weights));
      QNN_UNROLL for (int r = 0; r < rows; r++) {
        const int row = y - r * stride;
        if (0 <= row && row < height)
          add_taps(acc[r], x, weights + row * WEIGHT_BYTES * VECTOR_BYTES);
      }
    }
    weights += height * WEIGHT_BYTES * VECTOR_BYTES;
  } while ((taps += TAPS) != last_tap);

  const range_vectors range = broadcast_range(args->requantization.range);
  const qnn_result result = args->requantization.result;
  uint8_t *output = args->output + first * args->output_pitch + s.start * result_bytes(result);
  QNN_UNROLL for (int v = 0; v < 4; v++) {
    const float32x4_t multiplier = vld1q_f32(args->requantization.multiplier + s.phase + v * LANES);
    QNN_UNROLL for (int r = 0; r < rows; r++)
      acc[r][v] = (int32x4_t)(vcvtq_f32_s32(acc[r][v]) * multiplier);
  }
  if (__builtin_expect(result == QNN_TO_FLOATS, 0)) {
    QNN_UNROLL for (int i = 0; i < 4 * rows; i++) {
      const ptrdiff_t count = at_most(s.count - i % 4 * LANES, LANES);
      uint8_t *target = output + i / 4 * args->output_pitch + i % 4 * VECTOR_BYTES;
      if (count > 0) store_first(target, (uint8x16_t)acc[i / 4][i % 4], 4 * count);
    }
    return;
  }
  QNN_UNROLL for (int r = 0; r < rows; r++, output += args->output_pitch) {
    QNN_UNROLL for (int v = 0; v < 4; v++)
      acc[r][v] = vcvtnq_s32_f32((float32x4_t)acc[r][v]);
    store_first(output, narrow(acc[r], range), s.count);
  }
}

QNN_INLINE void depthwise_band(const qnn_depthwise_args *args, ptrdiff_t first, const int rows,
                               const int height, const int stride) {
  for (depthwise_strip s = {0}; s.start < args->length; s.start += s.count) {
    s.count = at_most(at_most(args->length - s.start, args->period - s.phase), VECTOR_BYTES);
    depthwise_tile(args, first, s, rows, height, stride);
    if ((s.phase += s.count) == args->period) s.phase = 0, s.source += args->input_period;
  }
}

QNN_INLINE void depthwise_rows(const qnn_depthwise_args *args, const int height, const int stride) {
  ptrdiff_t row = 0;
  for (; row + DEPTHWISE_ROWS <= args->rows; row += DEPTHWISE_ROWS) {
    depthwise_band(args, row, DEPTHWISE_ROWS, height, stride);
  }
  if (args->rows & 2) depthwise_band(args, row, 2, height, stride);
  if (args->rows & 1) depthwise_band(args, args->rows - 1, 1, height, stride);
}

static void depthwise(const qnn_depthwise_args *args) {
  if (args->height == 1) depthwise_rows(args, 1, 1);
  if (args->height == 3 && args->stride == 1) depthwise_rows(args, 3, 1);
  if (args->height == 3 && args->stride == 2) depthwise_rows(args, 3, 2);
  if (args->height == 5 && args->stride == 1) depthwise_rows(args, 5, 1);
  if (args->height == 5 && args->stride == 2) depthwise_rows(args, 5, 2);
}

#define DEPTHWISE_TILE depthwise, .width = VECTOR_BYTES, .lanes = LANES, .depth = TAPS
