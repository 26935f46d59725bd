// The end of a dynamic product; scaling.h has the formulas. It builds on rows/float_math.h.

QNN_INLINE void scale_rows(const qnn_scaling_args args, const qnn_scaling scaling,
                           const bool is_centred) {
  for (ptrdiff_t row = 0; row < args.rows; row++) {
    uint8_t *const sums = args.sums + row * args.pitch;
    const uint32_t shift = args.centre - args.zero_points[row * args.range_step];
    const floats input_scale = scaling == QNN_UNSCALED
                                   ? splat(1)
                                   : load_splat(args.input_scales + 4 * row * args.range_step);
    FOR_EACH_VECTOR(args.columns, FLOAT_LANES, {
      lane_bits sum = (lane_bits)load_some(sums + 4 * i, n);  // unsigned, since it may wrap
      if (!is_centred) sum += shift * (lane_bits)load_floats(args.weight_sums + i);
      floats result = (floats)sum;
      if (scaling != QNN_UNSCALED) {
        const floats real = to_floats((ints)sum), own = load_floats(args.weight_scales + i);
        result =
            scaling == QNN_SCALED_IN_TURN ? real * own * input_scale : real * (own * input_scale);
        result = canonical(result + load_floats(args.bias + i));
      }
      store_some(sums + 4 * i, result, n);
    })
  }
}

static void scale_sums(const qnn_scaling_args *args) {
#define SCALE_ROWS(kind) \
  case kind:             \
    return args->weight_sums ? scale_rows(*args, kind, false) : scale_rows(*args, kind, true)
  switch (args->scaling) {
    SCALE_ROWS(QNN_UNSCALED);
    SCALE_ROWS(QNN_SCALED_IN_TURN);
    SCALE_ROWS(QNN_SCALED_AT_ONCE);
  }
}
