// Kernels that need a whole row, or a whole column, of floats. They build on rows/floats.h.
//
// A reduction cuts its elements into sections of 512. Within one, element i goes to lane i % 16 and
// the lanes meet in the tree of `fold_group`. The sections' results then meet in order. So a result
// depends on the elements' indices alone, and the error of a long sum stays small.
#define SECTION 512

// Take `n` elements from index `at` on into some lanes. `x` holds them, and the others are kept.
#define TAKE_IN(lanes, at, n, ...)                                                    \
  {                                                                                   \
    const floats x = load_some(a + 4 * (at), n), before = lanes, after = __VA_ARGS__; \
    lanes = n == FLOAT_LANES ? after : choose(first_lanes(n), after, before);         \
  }

// Reduce the row `a`. The expression gives the lanes that follow `before` and the elements `x`.
#define FOLD_ROW(start, combine, ...)                                                  \
  ({                                                                                   \
    floats total = splat(start);                                                       \
    for (ptrdiff_t first = 0; first < count; first += SECTION) {                       \
      const ptrdiff_t end = at_most(first + SECTION, count);                           \
      float_group group;                                                               \
      QNN_UNROLL for (int v = 0; v < GROUP_VECTORS; v++)                               \
        group[v] = splat(start);                                                       \
      ptrdiff_t next = first;                                                          \
      for (; next + GROUP_LANES <= end; next += GROUP_LANES) {                         \
        QNN_UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {                           \
          const ptrdiff_t i = next + v * FLOAT_LANES, n = FLOAT_LANES;                 \
          TAKE_IN(group[v], i, n, __VA_ARGS__)                                         \
        }                                                                              \
      }                                                                                \
      QNN_UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {                             \
        const ptrdiff_t i = next + v * FLOAT_LANES, n = at_most(end - i, FLOAT_LANES); \
        if (n > 0) TAKE_IN(group[v], i, n, __VA_ARGS__)                                \
      }                                                                                \
      total = combine(total, splat(fold_group(group, combine)));                       \
    }                                                                                  \
    total;                                                                             \
  })

static inline floats plus_square(floats sum, floats x) { return fused(x, x, sum); }

typedef floats (*of_two)(floats, floats);

// The same order for each of `n` columns of one section, with a vector in place of each lane.
QNN_INLINE floats fold_section(const uint8_t *a, ptrdiff_t n, ptrdiff_t rows, ptrdiff_t stride,
                               const float start, const of_two take, const of_two combine) {
  floats lanes[GROUP_LANES];
  QNN_UNROLL for (int lane = 0; lane < GROUP_LANES; lane++)
    lanes[lane] = splat(start);
  for (; rows > 0; rows -= GROUP_LANES) {
    QNN_UNROLL for (int lane = 0; lane < GROUP_LANES; lane++) {
      if (lane < rows) lanes[lane] = take(lanes[lane], load_some(a, n)), a += stride;
    }
  }
  QNN_UNROLL for (int round = 1; round <= 4; round++) {
    const int half = GROUP_LANES >> round;
    QNN_UNROLL for (int lane = 0; lane < half; lane++)
      lanes[lane] = combine(lanes[lane], lanes[lane + half]);
  }
  return lanes[0];
}

QNN_INLINE void fold_columns(uint8_t *output, const uint8_t *a, ptrdiff_t count,
                             qnn_row_details matrix, const float start, const of_two take,
                             const of_two combine) {
  for (ptrdiff_t first = 0; !first || first < matrix.rows;
       first += SECTION, a += SECTION * matrix.stride) {
    const ptrdiff_t rows = at_most(matrix.rows - first, SECTION);
    FOR_EACH_VECTOR(count, FLOAT_LANES, {
      floats total = first ? load_some(output + 4 * i, n) : splat(start);
      total = combine(total, fold_section(a + 4 * i, n, rows, matrix.stride, start, take, combine));
      if (first + SECTION >= matrix.rows) total /= (float)matrix.divisor;
      store_some(output + 4 * i, canonical(total), n);
    })
  }
}

#define REDUCTION(name, start, take, combine)                                                   \
  ROW_KERNEL(name##_float32) {                                                                  \
    const float divisor = ((const qnn_row_details *)parameters)->divisor;                       \
    store_some(output, canonical(FOLD_ROW(start, combine, take(before, x)) / divisor), 1);      \
  }                                                                                             \
  ROW_KERNEL(name##_columns) {                                                                  \
    fold_columns(output, a, count, *(const qnn_row_details *)parameters, start, take, combine); \
  }

REDUCTION(sum, 0, plus, plus)
REDUCTION(sum_squares, 0, plus_square, plus)
REDUCTION(highest, -INFINITE, maximum, maximum)
REDUCTION(lowest, INFINITE, minimum, minimum)

static inline floats larger(floats a, floats b) { return greater(a, b); }

// It passes over NaN, and the order does not matter to its users.
QNN_INLINE floats peak_of(const uint8_t *a, ptrdiff_t count) {
  return FOLD_ROW(-INFINITE, larger, greater(x, before));
}

// As in NumPy: the first NaN, or else the first of the highest.
ROW_KERNEL(arg_max_float32) {
  const floats peak = FOLD_ROW(-INFINITE, maximum, maximum(before, x));
  int64_t index = 0;
  for (; index + FLOAT_LANES < count; index += FLOAT_LANES) {
    const floats x = load_floats(a + 4 * index);
    if (any_lane(is_equal(x, peak) | is_nan(x))) break;
  }
  const floats x = load_some(a + 4 * index, at_most(count - index, FLOAT_LANES));
  const floats places =
      choose(is_equal(x, peak) | is_nan(x), -to_floats(lane_numbers()), splat(-INFINITE));
  float_group group;
  QNN_UNROLL for (int v = 0; v < GROUP_VECTORS; v++)
    group[v] = places;
  index -= (int)fold_group(group, larger);
  memcpy(output, &index, sizeof index);
}

ROW_KERNEL(softmax) {
  const floats peak = peak_of(a, count);
  const floats share = 1 / FOLD_ROW(0, plus, ({
                                      const floats power = exp_of_bounded(x - peak);
                                      store_some(output + 4 * i, power, n);
                                      before + power;
                                    }));
  a = output;
  STORE_EACH(x * share)
}

// The term 1 of one peak stays out of the sum, so that a probability near 1 keeps its digits.
ROW_KERNEL(log_softmax) {
  const floats peak = peak_of(a, count), zero = splat(0);
  const floats peaks = FOLD_ROW(0, plus, before + choose(is_equal(x, peak), splat(1), zero));
  const floats others =
      FOLD_ROW(0, plus, before + choose(is_equal(x - peak, zero), zero, exp_of_bounded(x - peak)));
  const floats logarithm = log1p_of(others + (peaks - 1));
  STORE_EACH((x - peak) - logarithm)
}

// `b` holds the scales. A sum waits for each of its additions, so every pass takes a few rows in
// turn, whose sums then overlap.
QNN_INLINE void normalize(uint8_t *output, const uint8_t *input, const uint8_t *b, ptrdiff_t count,
                          qnn_row_details p, const bool centres) {
  float means[p.rows], inverses[p.rows];
  for (ptrdiff_t row = 0; row < p.rows; row++) {
    const uint8_t *a = input + row * p.stride;
    means[row] = centres ? FOLD_ROW(0, plus, before + x)[0] / (float)count : 0;
  }
  for (ptrdiff_t row = 0; row < p.rows; row++) {
    const uint8_t *a = input + row * p.stride;
    const float squares = FOLD_ROW(0, plus, plus_square(before, x - means[row]))[0];
    inverses[row] = 1 / square_root(splat(squares / (float)count + p.epsilon))[0];
  }
  for (ptrdiff_t row = 0; row < p.rows; row++, output += 4 * count) {
    const uint8_t *a = input + row * p.stride;
    const floats mean = splat(means[row]), inverse = splat(inverses[row]);
    if (p.bias) {
      STORE_EACH(fused((x - mean) * inverse, load_some(b + 4 * i, n), load_some(p.bias + 4 * i, n)))
    } else {
      STORE_EACH((x - mean) * inverse * load_some(b + 4 * i, n))
    }
  }
}

ROW_KERNEL(layer_norm) {
  normalize(output, a, b, count, *(const qnn_row_details *)parameters, true);
}

ROW_KERNEL(rms_norm) {
  normalize(output, a, b, count, *(const qnn_row_details *)parameters, false);
}
