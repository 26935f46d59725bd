// What comes before and after the tiles of a dynamic product. It builds on rows/float_math.h.

static inline floats lower(floats a, floats b) { return lesser(a, b); }
static inline floats higher(floats a, floats b) { return greater(a, b); }

static void float_range(float *range, const uint8_t *input, ptrdiff_t count) {
  float_group low, high;
  QNN_UNROLL for (int v = 0; v < GROUP_VECTORS; v++)
    low[v] = splat(-0.f), high[v] = splat(0);
  lane_mask nans = first_lanes(0);
  // The zeros that fill a last vector change nothing.
  FOR_EACH_VECTOR(count, 4 * FLOAT_LANES, {
    floats x[4];
    QNN_UNROLL for (int v = 0; v < 4; v++) {
      const ptrdiff_t first = v * FLOAT_LANES;
      x[v] = n > first ? load_some(input + 4 * (i + first), at_most(n - first, FLOAT_LANES))
                       : splat(0);
    }
    nans = with_nans(with_nans(nans, x[0], x[1]), x[2], x[3]);
    low[0] = lesser(lesser(lesser(x[0], x[1]), lesser(x[2], x[3])), low[0]);
    high[0] = greater(greater(greater(x[0], x[1]), greater(x[2], x[3])), high[0]);
  })
  range[0] = fold_group(low, lower);
  range[1] = any_lane(nans) ? NOT_A_NUMBER : fold_group(high, higher);
}

// scaling.h has the formulas.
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
