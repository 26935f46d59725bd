// Pools of floats. A window's pixels are taken row by row.

QNN_INLINE floats window_maximum(const uint8_t *input, qnn_window w, ptrdiff_t lanes) {
  floats most = splat(-INFINITE);
  lane_mask nans = {0};
  for (ptrdiff_t y = 0; y < w.rows; y++) {
    for (ptrdiff_t x = 0; x < w.columns; x++) {
      const floats pixel = load_some(input + y * w.row_stride + x * w.column_stride, lanes);
      most = greater(most, pixel);
      nans = with_nans(nans, pixel, pixel);
    }
  }
  return choose(nans, splat(NOT_A_NUMBER), most);
}

QNN_INLINE floats window_sum(const uint8_t *input, qnn_window w, ptrdiff_t lanes) {
  floats sum = {0};
  for (ptrdiff_t y = 0; y < w.rows; y++) {
    for (ptrdiff_t x = 0; x < w.columns; x++) {
      sum += load_some(input + y * w.row_stride + x * w.column_stride, lanes);
    }
  }
  return sum;
}

static void float_max_window(uint8_t *output, const uint8_t *input, const qnn_window *window) {
  WITH_WINDOW(window,
              FOR_EACH_VECTOR(w.channels / 4, FLOAT_LANES,
                              store_some(output + 4 * i, window_maximum(input + 4 * i, w, n), n)))
}

static void float_average_window(uint8_t *output, const uint8_t *input, const qnn_window *window,
                                 float divisor) {
  WITH_WINDOW(window, FOR_EACH_VECTOR(w.channels / 4, FLOAT_LANES, {
                store_some(output + 4 * i, canonical(window_sum(input + 4 * i, w, n) / divisor), n);
              }))
}
