// Element-wise kernels. Each is a function of whole vectors, and one loop that masks the tail.

// A constant, full `count` makes these plain loads and stores.
QNN_INLINE vec load_row(const uint8_t *p, ptrdiff_t count) {
  if (__builtin_constant_p(count) && count == VECTOR_BYTES) return load(p);
#if VECTOR_BYTES == 32
  // AVX2 masks only whole words of four bytes, but most channel counts are multiples of that.
  const vec starts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
  const vec mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(count), starts);
  if (count % 4 == 0) return _mm256_maskload_epi32((const int *)p, mask);
#endif
  return load_first(p, count);
}

QNN_INLINE void store_row(uint8_t *p, vec v, ptrdiff_t count) {
  if (__builtin_constant_p(count) && count == VECTOR_BYTES) {
    store(p, v);
  } else {
    store_first(p, v, count);
  }
}

// Conversion turns anything too large into INT32_MIN, which is right only for negative numbers.
QNN_INLINE vec round_saturating(floats x) { return V(cvtps_epi32)(V(min_ps)(x, V(set1_ps)(256))); }

QNN_INLINE vec rescale(vec sums, floats multiplier) {
  return round_saturating(V(cvtepi32_ps)(sums) * multiplier);
}

QNN_INLINE vec half_as_words(vec bytes, const int half) {
  return half ? V(unpackhi_epi8)(bytes, ZERO) : V(unpacklo_epi8)(bytes, ZERO);
}

QNN_INLINE vec load_row_as_words(const uint8_t *p, ptrdiff_t count) {
  if (count == VECTOR_BYTES / 2) return load_bytes_as_words(p);
  const vec tail = load_row(p, count);
  return load_bytes_as_words(&tail);
}

static void widen(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                  const void *parameters) {
  FOR_EACH_VECTOR(count, VECTOR_BYTES / 2,
                  store_row(output + 2 * i, load_row_as_words(a + i, n), 2 * n));
}

// A byte shuffle looks up 16 entries and gives 0 where the index has its top bit set; bits 4 to 6
// then choose among eight such results.
QNN_INLINE vec look_up(const uint8_t *table, vec index) {
  const vec flipped = index ^ V(set1_epi8)(-128);
  vec found[8];
  QNN_UNROLL for (int i = 0; i < 8; i++) {
    found[i] = V(shuffle_epi8)(load_to_every_lane(table + 16 * i), index) |
               V(shuffle_epi8)(load_to_every_lane(table + 128 + 16 * i), flipped);
  }
  QNN_UNROLL for (int half = 4; half > 0; half /= 2) {
    index = V(add_epi8)(index, index);
    QNN_UNROLL for (int i = 0; i < half; i++) {
      found[i] = select_by_top_bit(found[i], found[i + half], index);
    }
  }
  return found[0];
}

#if VNNI && VECTOR_BYTES == 64
// VBMI looks up 128 entries at once. Of the CPUs with AVX-512 VNNI, the first lack it.
__attribute__((target("avx512vbmi"))) static void lookup_vbmi(uint8_t *output, const uint8_t *a,
                                                              ptrdiff_t count,
                                                              const uint8_t *table) {
  const vec t[4] = {load(table), load(table + 64), load(table + 128), load(table + 192)};
  FOR_EACH_VECTOR(count, VECTOR_BYTES, {
    const vec index = load_row(a + i, n);
    const vec low = _mm512_permutex2var_epi8(t[0], index, t[1]);
    const vec high = _mm512_permutex2var_epi8(t[2], index, t[3]);
    store_row(output + i, select_by_top_bit(low, high, index), n);
  });
}
#endif

static void lookup(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                   const void *parameters) {
#if VNNI && VECTOR_BYTES == 64
  if (__builtin_cpu_supports("avx512vbmi")) {
    lookup_vbmi(output, a, count, parameters);
    return;
  }
#endif
  FOR_EACH_VECTOR(count, VECTOR_BYTES,
                  store_row(output + i, look_up(parameters, load_row(a + i, n)), n));
}

static void add(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                const void *parameters) {
  const qnn_add *p = parameters;
  const vec multipliers =
      V(set1_epi32)((uint16_t)p->a_multiplier | (uint32_t)(uint16_t)p->b_multiplier << 16);
  const vec bias = V(set1_epi32)(p->bias), shift = V(set1_epi32)(p->shift);
  const vec low = V(set1_epi8)(p->low), high = V(set1_epi8)(p->high);
  FOR_EACH_VECTOR(count, VECTOR_BYTES, {
    vec v[4];
    zip_words(v, load_row(a + i, n), load_row(b + i, n));
    QNN_UNROLL for (int j = 0; j < 4; j++) {
      v[j] = V(srav_epi32)(dot(bias, v[j], multipliers, QNN_WORDS), shift);
    }
    const vec bytes = V(packus_epi16)(V(packs_epi32)(v[0], v[1]), V(packs_epi32)(v[2], v[3]));
    store_row(output + i, clamp_bytes(bytes, low, high), n);
  });
}

static void multiply(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                     const void *parameters) {
  const qnn_multiply *p = parameters;
  const vec a_zero = V(set1_epi16)(p->a_zero_point), b_zero = V(set1_epi16)(p->b_zero_point);
  const floats multiplier = V(set1_ps)(p->multiplier);
  const range_vectors range = broadcast_range(p->range);
  FOR_EACH_VECTOR(count, VECTOR_BYTES, {
    const vec x = load_row(a + i, n), y = load_row(b + i, n);
    vec v[4];
    QNN_UNROLL for (int half = 0; half < 2; half++) {
      const vec u = V(sub_epi16)(half_as_words(x, half), a_zero);
      const vec w = V(sub_epi16)(half_as_words(y, half), b_zero);
      const vec low = V(mullo_epi16)(u, w), high = V(mulhi_epi16)(u, w);
      v[2 * half] = rescale(V(unpacklo_epi16)(low, high), multiplier);
      v[2 * half + 1] = rescale(V(unpackhi_epi16)(low, high), multiplier);
    }
    store_row(output + i, narrow(v, range), n);
  });
}

static void clamp(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                  const void *parameters) {
  const qnn_clamp *p = parameters;
  const vec flip = V(set1_epi8)(p->flip), low = V(set1_epi8)(p->low), high = V(set1_epi8)(p->high);
  FOR_EACH_VECTOR(count, VECTOR_BYTES,
                  store_row(output + i, clamp_bytes(load_row(a + i, n) ^ flip, low, high), n));
}

QNN_INLINE floats load_floats(const uint8_t *p, int index, ptrdiff_t count) {
  return (floats)load_row(p + index * VECTOR_BYTES, 4 * at_most(count - index * LANES, LANES));
}

QNN_INLINE bool any_without(vec v, int32_t bits) {
#if VECTOR_BYTES == 64
  return _mm512_testn_epi32_mask(v, _mm512_set1_epi32(bits));
#else
  return _mm256_movemask_epi8(_mm256_cmpeq_epi32(v & _mm256_set1_epi32(bits), ZERO));
#endif
}

// Round four vectors of products with 2^16 / scale, and say whether the quotients, which are
// slower, surely round alike. Up to 256 steps the two differ by under 8 / 2^16 of a step, so only a
// fraction that near a half is in doubt; the offset moves those to 0..15. NaN and what overflows
// become INT32_MIN, whose fraction is 0 too.
QNN_INLINE bool round_products(vec v[4], const uint8_t *p, floats reciprocal) {
  vec least = ~ZERO;
  QNN_UNROLL for (int j = 0; j < 4; j++) {
    const vec fixed = V(cvtps_epi32)((floats)load(p + j * VECTOR_BYTES) * reciprocal + 0x8008);
    least = V(min_epu16)(least, fixed);
    v[j] = V(srai_epi32)(fixed, 16);
  }
  return !any_without(least, 0xfff0);
}

static void quantize(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                     const void *parameters) {
  const qnn_affine *p = parameters;
  const floats divisor = V(set1_ps)(p->scale), reciprocal = V(set1_ps)(0x1p16f / p->scale);
  const range_vectors range = broadcast_range((qnn_output_range){p->zero_point, 0, 255});
  FOR_EACH_VECTOR(count, VECTOR_BYTES, {
    vec v[4] = {0};
    if (n < VECTOR_BYTES || !round_products(v, a + 4 * i, reciprocal)) {
      QNN_UNROLL for (int j = 0; j < 4; j++) {
        if (j * LANES < n)
          v[j] = round_saturating(nan_to_zero(load_floats(a + 4 * i, j, n) / divisor));
      }
    }
    store_row(output + i, in_order(narrow(v, range)), n);
  });
}

static void dequantize(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                       const void *parameters) {
  const qnn_affine *p = parameters;
  const vec flip = V(set1_epi32)(p->flip), zero_point = V(set1_epi32)(p->zero_point);
  const floats factor = V(set1_ps)(p->scale);
  FOR_EACH_VECTOR(count, LANES, {
    const vec tail = n < LANES ? load_first(a + i, n) : ZERO;
    const vec q = load_bytes_as_sums(n < LANES ? (const void *)&tail : a + i) ^ flip;
    store_row(output + 4 * i, (vec)(V(cvtepi32_ps)(V(sub_epi32)(q, zero_point)) * factor), 4 * n);
  });
}
