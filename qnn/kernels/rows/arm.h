// Element-wise kernels.

#define ROW_KERNEL(name)                                                                 \
  static void name(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count, \
                   const void *parameters)

ROW_KERNEL(widen) {
  FOR_EACH_VECTOR(
      count, VECTOR_BYTES / 2,
      store_first(output + 2 * i, (uint8x16_t)half_as_words(load_first(a + i, n), 0), 2 * n));
}

// Each instruction looks up 64 entries, and leaves the bytes whose index is beyond them.
ROW_KERNEL(lookup) {
  const uint8_t *table = parameters;
  const uint8x16x4_t first = vld1q_u8_x4(table), second = vld1q_u8_x4(table + 64);
  const uint8x16x4_t third = vld1q_u8_x4(table + 128), fourth = vld1q_u8_x4(table + 192);
  FOR_EACH_VECTOR(count, VECTOR_BYTES, {
    const uint8x16_t index = load_first(a + i, n);
    const uint8x16_t low = vqtbx4q_u8(vqtbl4q_u8(first, index), second, index ^ 64);
    const uint8x16_t high = vqtbx4q_u8(vqtbl4q_u8(third, index ^ 128), fourth, index ^ 192);
    store_first(output + i, low | high, n);
  });
}

ROW_KERNEL(add) {
  const qnn_add *p = parameters;
  const int16x8_t a_multiplier = vdupq_n_s16(p->a_multiplier);
  const int16x8_t b_multiplier = vdupq_n_s16(p->b_multiplier);
  const int32x4_t bias = vdupq_n_s32(p->bias), shift = vdupq_n_s32(-p->shift);
  const range_vectors range = broadcast_range((qnn_output_range){0, p->low, p->high});
  FOR_EACH_VECTOR(count, VECTOR_BYTES, {
    const uint8x16_t x = load_first(a + i, n), y = load_first(b + i, n);
    int16x8_t shifted[2];
    QNN_UNROLL for (int half = 0; half < 2; half++) {
      int32x4_t acc[2] = {bias, bias};
      add_products(acc, half_as_words(x, half), a_multiplier);
      add_products(acc, half_as_words(y, half), b_multiplier);
      acc[0] = vshlq_s32(acc[0], shift), acc[1] = vshlq_s32(acc[1], shift);
      shifted[half] = to_words(acc);
    }
    store_first(output + i, to_bytes(shifted[0], shifted[1], range), n);
  });
}

QNN_INLINE int16x8_t half_less(uint8x16_t x, uint8x16_t zero_point, const int half) {
  return (int16x8_t)(half ? vsubl_high_u8(x, zero_point)
                          : vsubl_u8(vget_low_u8(x), vget_low_u8(zero_point)));
}

ROW_KERNEL(multiply) {
  const qnn_multiply *p = parameters;
  const uint8x16_t a_zero = vdupq_n_u8(p->a_zero_point), b_zero = vdupq_n_u8(p->b_zero_point);
  const float32x4_t multiplier = vdupq_n_f32(p->multiplier);
  const range_vectors range = broadcast_range(p->range);
  FOR_EACH_VECTOR(count, VECTOR_BYTES, {
    const uint8x16_t x = load_first(a + i, n), y = load_first(b + i, n);
    int32x4_t products[4];
    QNN_UNROLL for (int half = 0; half < 2; half++) {
      const int16x8_t u = half_less(x, a_zero, half), w = half_less(y, b_zero, half);
      products[2 * half] = vmull_s16(vget_low_s16(u), vget_low_s16(w));
      products[2 * half + 1] = vmull_high_s16(u, w);
    }
    store_first(output + i, requantize(products, multiplier, range), n);
  });
}

ROW_KERNEL(clamp) {
  const qnn_clamp *p = parameters;
  const uint8x16_t flip = vdupq_n_u8(p->flip), low = vdupq_n_u8(p->low), high = vdupq_n_u8(p->high);
  FOR_EACH_VECTOR(count, VECTOR_BYTES, {
    store_first(output + i, vminq_u8(vmaxq_u8(load_first(a + i, n) ^ flip, low), high), n);
  });
}

ROW_KERNEL(quantize) {
  const qnn_affine *p = parameters;
  const float32x4_t divisor = vdupq_n_f32(p->scale);
  const range_vectors range = broadcast_range((qnn_output_range){p->zero_point, 0, 255});
  FOR_EACH_VECTOR(count, VECTOR_BYTES, {
    int32x4_t rounded[4] = {0};
    QNN_UNROLL for (int v = 0; v < 4; v++) {
      if (v * LANES >= n) break;
      const uint8x16_t real =
          load_first(a + 4 * (i + v * LANES), 4 * at_most(n - v * LANES, LANES));
      rounded[v] = vcvtnq_s32_f32((float32x4_t)real / divisor);
    }
    store_first(output + i, narrow(rounded, range), n);
  });
}

ROW_KERNEL(dequantize) {
  const qnn_affine *p = parameters;
  const uint8x16_t flip = vdupq_n_u8(p->flip), zero_point = vdupq_n_u8(p->zero_point);
  const float32x4_t factor = vdupq_n_f32(p->scale);
  FOR_EACH_VECTOR(count, VECTOR_BYTES, {
    const uint8x16_t x = load_first(a + i, n) ^ flip;
    QNN_UNROLL for (int v = 0; v < 4; v++) {
      if (v * LANES >= n) break;
      const float32x4_t steps = vcvtq_f32_s32(half_as_sums(half_less(x, zero_point, v / 2), v % 2));
      store_first(output + 4 * (i + v * LANES), (uint8x16_t)(steps * factor),
                  4 * at_most(n - v * LANES, LANES));
    }
  });
}
