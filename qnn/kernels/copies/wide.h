// Copies in vectors of the float kernels' width: broadcasts, and transposition of 4-byte items.

// Eight bytes of copies of an item of 1, 2, 4 or 8.
QNN_INLINE uint64_t repeated(const uint8_t *item, ptrdiff_t size) {
  uint16_t two;
  uint32_t four;
  uint64_t eight;
  switch (size) {
    case 1: return *item * 0x0101010101010101u;
    case 2: return memcpy(&two, item, 2), two * 0x0001000100010001u;
    case 4: return memcpy(&four, item, 4), four * 0x0000000100000001u;
    default: return memcpy(&eight, item, 8), eight;
  }
}

QNN_INLINE void fill_with_vectors(uint8_t *output, const uint8_t *input, ptrdiff_t input_stride,
                                  ptrdiff_t count, ptrdiff_t bytes, const ptrdiff_t size) {
  typedef uint64_t eights __attribute__((vector_size(VECTOR_BYTES)));
  for (; count > 0; count--, output += bytes, input += input_stride) {
    const floats v = (floats)(repeated(input, size) + (eights){0});
    if (bytes <= 16) {  // a wider store would mostly straddle two cache lines
      memcpy(output, &v, 16);
    } else {
      for (ptrdiff_t i = 0; i < bytes; i += VECTOR_BYTES) store_floats(output + i, v);
    }
  }
}

static void fill_runs(uint8_t *output, const uint8_t *input, ptrdiff_t input_stride,
                      ptrdiff_t count, ptrdiff_t bytes, ptrdiff_t size) {
  if (size == 4) return fill_with_vectors(output, input, input_stride, count, bytes, 4);
  if (size <= 2 || size == 8)
    return fill_with_vectors(output, input, input_stride, count, bytes, size);
  for (; count > 0; count--, output += bytes, input += input_stride) {
    memcpy(output, input, size);
    for (ptrdiff_t filled = size; filled < bytes; filled *= 2)
      memcpy(output + filled, output, at_most(filled, bytes - filled));
  }
}

// Take a lane of each in turn, from the first or the second half of both.
QNN_INLINE floats zip_lanes(floats a, floats b, const int half) {
#if defined(__clang__)
  floats zipped;
  QNN_UNROLL EACH_LANE zipped[lane] = (lane % 2 ? b : a)[(half * FLOAT_LANES + lane) / 2];
  return zipped;
#else
  const ints lanes = lane_numbers();
  return __builtin_shuffle(a, b, ((half * FLOAT_LANES + lanes) >> 1) + (lanes & 1) * FLOAT_LANES);
#endif
}

// As in transpose.h, zipping row i with row i + FLOAT_LANES / 2 again and again transposes them.
QNN_INLINE void transpose_square(uint8_t *output, ptrdiff_t output_stride, const uint8_t *input,
                                 ptrdiff_t input_stride, ptrdiff_t rows, ptrdiff_t columns) {
  floats v[FLOAT_LANES], zipped[FLOAT_LANES];
  QNN_UNROLL EACH_LANE v[lane] =
      lane < rows ? load_some(input + lane * input_stride, columns) : splat(0);
  QNN_UNROLL for (int round = 0; round < __builtin_ctz(FLOAT_LANES); round++) {
    QNN_UNROLL EACH_LANE zipped[lane] =
        zip_lanes(v[lane / 2], v[(lane + FLOAT_LANES) / 2], lane % 2);
    QNN_UNROLL EACH_LANE v[lane] = zipped[lane];
  }
  QNN_UNROLL EACH_LANE {
    if (lane < columns) store_some(output + lane * output_stride, v[lane], rows);
  }
}

// With a constant count of planes the compiler vectorizes these loops.
QNN_INLINE void move_planes(uint8_t *restrict output, const uint8_t *restrict input,
                            ptrdiff_t stride, ptrdiff_t count, const int planes, const bool joins) {
  for (ptrdiff_t i = 0; i < count; i++) {
    QNN_UNROLL for (int plane = 0; plane < planes; plane++) {
      const ptrdiff_t apart = plane * stride + 4 * i, together = 4 * (i * planes + plane);
      memcpy(output + (joins ? together : apart), input + (joins ? apart : together), 4);
    }
  }
}

static void transpose_words(uint8_t *output, ptrdiff_t output_stride, const uint8_t *input,
                            ptrdiff_t input_stride, ptrdiff_t rows, ptrdiff_t columns) {
  QNN_UNROLL for (int planes = 2; planes <= 4; planes++) {
    if (rows == planes && output_stride == 4 * planes)
      return move_planes(output, input, input_stride, columns, planes, true);
    if (columns == planes && input_stride == 4 * planes)
      return move_planes(output, input, output_stride, rows, planes, false);
  }
  // Blocks of 64 by 64 use up each cache line, on both sides, before it is evicted.
  for (ptrdiff_t left = 0; left < columns; left += 64) {
    for (ptrdiff_t top = 0; top < rows; top += 64) {
      for (ptrdiff_t x = left; x < at_most(left + 64, columns); x += FLOAT_LANES) {
        for (ptrdiff_t y = top; y < at_most(top + 64, rows); y += FLOAT_LANES) {
          uint8_t *target = output + x * output_stride + 4 * y;
          const uint8_t *source = input + y * input_stride + 4 * x;
          if (y + FLOAT_LANES <= rows && x + FLOAT_LANES <= columns) {
            transpose_square(target, output_stride, source, input_stride, FLOAT_LANES, FLOAT_LANES);
          } else {
            transpose_square(target, output_stride, source, input_stride,
                             at_most(rows - y, FLOAT_LANES), at_most(columns - x, FLOAT_LANES));
          }
        }
      }
    }
  }
}
