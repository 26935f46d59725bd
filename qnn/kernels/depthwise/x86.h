// The depthwise tile: one vector of bytes that slides down the rows.
//
// Interleaving the taps of a kernel row fills the lanes of the dot product, and all the output rows
// that read an input row share its interleaving.

typedef struct {
  ptrdiff_t offsets[4];
  byte_mask inside[4];
} tap_group;

QNN_INLINE tap_group locate_taps(const qnn_tap *taps, ptrdiff_t start, bool at_border,
                                 const int depth) {
  tap_group group = {0};
  QNN_UNROLL for (int t = 0; t < depth; t++)
    group.offsets[t] = taps[t].offset;
  if (at_border) {
    QNN_UNROLL for (int t = 0; t < depth; t++) {
      group.inside[t] = bytes_between(taps[t].begin - start, taps[t].end - start);
    }
  }
  return group;
}

QNN_INLINE void zip_taps(vec zipped[4], const uint8_t *row, const tap_group *group, bool at_border,
                         vec padding, const int depth) {
  vec x[4];
  QNN_UNROLL for (int t = 0; t < depth; t++)
    x[t] = load(row + group->offsets[t]);
  if (at_border) {
    QNN_UNROLL for (int t = 0; t < depth; t++)
      x[t] = select_bytes(padding, x[t], group->inside[t]);
  }
  if (depth == 2) {
    zip_words(zipped, x[0], x[1]);
    return;
  }
  const vec ab_low = V(unpacklo_epi8)(x[0], x[1]), ab_high = V(unpackhi_epi8)(x[0], x[1]);
  const vec cd_low = V(unpacklo_epi8)(x[2], x[3]), cd_high = V(unpackhi_epi8)(x[2], x[3]);
  zipped[0] = V(unpacklo_epi16)(ab_low, cd_low);
  zipped[1] = V(unpackhi_epi16)(ab_low, cd_low);
  zipped[2] = V(unpacklo_epi16)(ab_high, cd_high);
  zipped[3] = V(unpackhi_epi16)(ab_high, cd_high);
}

// The vector at `start` of every output row. acc[k] belongs to the kth row that is not yet stored.
// A `resident` tile has one group of taps, which stays in registers with its weights.
typedef struct {
  vec acc[5][4], kept[3][4];
  tap_group group;
  const uint8_t *input;
  const vec *weights;
  const int32_t *bias;
  ptrdiff_t start, y;
  bool at_border;
} depthwise_strip;

// Take in the next input row, which is row `t` of acc[0]'s window.
QNN_INLINE void take_row(const qnn_depthwise_args *args, depthwise_strip *s, const int t,
                         const int height, const int stride, const int element,
                         const bool resident) {
  const int depth = element == QNN_WORDS ? 2 : 4;
  const vec padding = V(set1_epi8)(args->padding);
  if (t % stride == 0) {
    QNN_UNROLL for (int v = 0; v < 4; v++)
      s->acc[t / stride][v] = load(s->bias + v * LANES);
  }
  ptrdiff_t g = 0;
  do {
    vec x[4];
    if (__builtin_expect((size_t)s->y < (size_t)args->input_rows, 1)) {
      if (!resident) s->group = locate_taps(args->taps + g * depth, s->start, s->at_border, depth);
      zip_taps(x, s->input, &s->group, s->at_border, padding, depth);
    } else {
      x[0] = x[1] = x[2] = x[3] = element == QNN_WORDS ? V(srli_epi16)(padding, 8) : padding;
    }
    QNN_UNROLL for (int k = 0; k <= t / stride; k++) {
      const int row = t - k * stride;
      QNN_UNROLL for (int v = 0; v < 4; v++) {
        const vec *w = s->weights + 4 * (g * height + row) + v;
        s->acc[k][v] = resident ? dot(s->acc[k][v], x[v], s->kept[row][v], element)
                                : dot_memory(s->acc[k][v], x[v], w, element);
      }
    }
  } while (!resident && ++g < args->groups);
  s->y++, s->input += args->input_pitch;
}

QNN_INLINE void depthwise_strips(const qnn_depthwise_args *shared, const int height,
                                 const int stride, const int element, const bool resident) {
  const qnn_depthwise_args args = *shared;  // a copy, which no store of bytes can alias
  const range_vectors range = broadcast_range(args.requantization.range);
  for (ptrdiff_t phase = 0; phase < args.period; phase += VECTOR_BYTES) {
    const uint8_t *top = args.input + args.first_row * args.input_pitch + phase;
    const float *multiplier = args.requantization.multiplier + phase;
    depthwise_strip s;
    s.weights = (const vec *)(args.weights + 4 * phase * args.groups * height);
    s.bias = args.requantization.bias + phase;
    QNN_UNROLL for (int i = 0; i < 4 * height * resident; i++)
      s.kept[i / 4][i % 4] = s.weights[i];

    for (s.start = phase; s.start < args.length; s.start += args.period, top += args.input_period) {
      const ptrdiff_t count =
          at_most(at_most(args.length - s.start, args.period - phase), VECTOR_BYTES);
      uint8_t *output = args.output + s.start;
      s.input = top, s.y = args.first_row;
      s.at_border = s.start < args.inner_begin || s.start + count > args.inner_end;
      if (resident) s.group = locate_taps(args.taps, s.start, s.at_border, 4);
      QNN_UNROLL for (int t = 0; t < height - stride; t++)
        take_row(&args, &s, t, height, stride, element, resident);
      ptrdiff_t rows = args.rows;
      do {
        QNN_UNROLL for (int t = height - stride; t < height; t++)
          take_row(&args, &s, t, height, stride, element, resident);
        vec rounded[4];
        QNN_UNROLL for (int v = 0; v < 4; v++) {
          rounded[v] = scale(s.acc[0][v], V(loadu_ps)(multiplier + v * LANES));
          QNN_UNROLL for (int k = 0; k < (height - 1) / stride; k++)
            s.acc[k][v] = s.acc[k + 1][v];
        }
        store_first(output, narrow(rounded, range), count);
        output += args.output_pitch;
      } while (--rows);
    }
  }
}

QNN_INLINE void depthwise(const qnn_depthwise_args *args, const int element) {
  switch (10 * args->height + args->stride) {
    case 11: depthwise_strips(args, 1, 1, element, false); break;
    case 31: depthwise_strips(args, 3, 1, element, false); break;
    case 32: depthwise_strips(args, 3, 2, element, false); break;
    case 51: depthwise_strips(args, 5, 1, element, false); break;
    case 52: depthwise_strips(args, 5, 2, element, false); break;
  }
}

static void depthwise_words(const qnn_depthwise_args *args) { depthwise(args, QNN_WORDS); }

#if VNNI
static void depthwise_bytes(const qnn_depthwise_args *args) {
  if (VECTOR_BYTES < 64 || args->height != 3 || args->groups > 1) {
    depthwise(args, QNN_BYTES);
  } else if (args->stride == 1) {
    depthwise_strips(args, 3, 1, QNN_BYTES, true);
  } else {
    depthwise_strips(args, 3, 2, QNN_BYTES, true);
  }
}
#endif
