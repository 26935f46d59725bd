// Linear resizing of floats.

QNN_INLINE void blend_run(uint8_t *output, const uint8_t *first, const uint8_t *second, int weight,
                          ptrdiff_t count) {
  const floats w = splat(weight * 0x1p-24f);
  FOR_EACH_VECTOR(count, FLOAT_LANES, {
    floats x = load_some(first + 4 * i, n);
    if (weight) x = fused(w, load_some(second + 4 * i, n), (1 - w) * x);
    store_some(output + 4 * i, canonical(x), n);
  })
}

static void float_blend_pixels(uint8_t *output, const uint8_t *input, const qnn_blend *blends,
                               ptrdiff_t pixels, ptrdiff_t channels) {
  for (ptrdiff_t x = 0; x < pixels; x++, output += channels) {
    const qnn_blend b = blends[x];
    blend_run(output, input + b.first, input + b.second, b.weight, channels / 4);
  }
}

static void float_blend_rows(uint8_t *output, const uint8_t *first, const uint8_t *second,
                             int weight, ptrdiff_t bytes) {
  blend_run(output, first, second, weight, bytes / 4);
}
