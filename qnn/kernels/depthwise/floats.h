// The float depthwise tile: one vector of channels of a few neighbouring pixels.

#define TILE_PIXELS 8
#define MOST_SHARED_TAPS 7

// Left alone, GCC loads a vector again in each instruction that uses it.
QNN_INLINE floats in_register(floats x) {
#ifdef X86
  __asm__("" : "+v"(x));
#endif
  return x;
}

// With constant `taps` and `stride`, and no dilation, each input is loaded once for all its taps.
// Taps of 0 mean any geometry. A tile `at_edge` may have fewer pixels, and taps in the padding.
QNN_INLINE void depthwise_tile(const qnn_float_depthwise_args *a, ptrdiff_t pixel, ptrdiff_t count,
                               const int taps, const int stride, const bool at_edge) {
  const qnn_axis axis = a->columns;
  const ptrdiff_t left = pixel * axis.stride - axis.before;
  const floats low = splat(a->bounds.low), high = splat(a->bounds.high);
  const int span = (TILE_PIXELS - 1) * stride + taps;
  uint32_t real = 0;  // a bit for each column of the span that some pixel of the tile reads
  if (taps && at_edge) {
    const ptrdiff_t end = at_most((count - 1) * stride + taps, axis.size - left);
    if (end > 0 && -left < end) real = (1u << end) - (1u << (left < 0 ? -left : 0));
  }
  const uint8_t *vector_weights = a->weights;
  for (ptrdiff_t c = 0; c < a->channels; c += FLOAT_LANES, vector_weights += a->vector_bytes) {
    floats acc[TILE_PIXELS];
    QNN_UNROLL for (int p = 0; p < TILE_PIXELS; p++)
      acc[p] = load_floats(a->bias + c);
    for (ptrdiff_t row = 0; row < a->row_count; row++) {
      const uint8_t *weights = vector_weights + a->rows[row].weights;
      uintptr_t input = (uintptr_t)a->input + a->rows[row].input + left * axis.pitch + 4 * c;
      if (taps) {
        floats w[MOST_SHARED_TAPS];
        QNN_UNROLL for (int t = 0; t < taps; t++)
          w[t] = load_floats(weights + t * VECTOR_BYTES);
        QNN_UNROLL for (int column = 0; column < span; column++, input += axis.pitch) {
          __asm__("" : "+r"(input));  // one running pointer, not a spilled one for each column
          if (at_edge && !__builtin_expect(real >> column & 1, 1)) continue;
          const floats x = in_register(load_floats((const void *)input));
          QNN_UNROLL for (int t = 0; t < taps; t++) {
            const int p = (column - t) / stride;
            if (column >= t && (column - t) % stride == 0 && p < TILE_PIXELS)
              acc[p] = fused(x, w[t], acc[p]);
          }
        }
        continue;
      }
      for (ptrdiff_t t = 0; t < axis.taps; t++, input += axis.dilation * axis.pitch) {
        const floats w = load_floats(weights + t * VECTOR_BYTES);
        QNN_UNROLL for (int p = 0; p < TILE_PIXELS; p++) {
          if (at_edge && p >= count) break;
          if (at_edge && (size_t)(left + t * axis.dilation + p * axis.stride) >= (size_t)axis.size)
            continue;
          acc[p] =
              fused(load_floats((const void *)(input + p * axis.stride * axis.pitch)), w, acc[p]);
        }
      }
    }
    const ptrdiff_t lanes = at_most(a->channels - c, FLOAT_LANES), pitch = a->output_pitch;
    uint8_t *output = a->output + (pixel - a->first) * pitch + 4 * c;
    lane_mask nans = {0};
    QNN_UNROLL for (int p = 0; p < TILE_PIXELS; p += 2)
      nans = with_nans(nans, acc[p], acc[p + 1]);
    if (__builtin_expect(any_lane(nans), 0)) {
      QNN_UNROLL for (int p = 0; p < TILE_PIXELS; p++)
        acc[p] = canonical(acc[p]);
    }
#define EACH_PIXEL QNN_UNROLL for (int p = 0; p < TILE_PIXELS; p++)
    if (a->bounds.low > -INFINITE) EACH_PIXEL acc[p] = greater(low, acc[p]);
    if (a->bounds.high < INFINITE) EACH_PIXEL acc[p] = lesser(high, acc[p]);
    if (__builtin_expect(lanes == FLOAT_LANES, 1)) {
      EACH_PIXEL {
        if (at_edge && p >= count) break;
        store_floats(output, acc[p]);
        output += pitch;
        __asm__("" : "+r"(output));
      }
    } else {
      EACH_PIXEL if (!at_edge || p < count) store_some(output + p * pitch, acc[p], lanes);
    }
#undef EACH_PIXEL
  }
}

QNN_INLINE void depthwise_row(const qnn_float_depthwise_args *a, const int taps, const int stride) {
  const qnn_axis axis = a->columns;
  const ptrdiff_t span = (TILE_PIXELS - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
  for (ptrdiff_t pixel = a->first, end = pixel + a->pixels; pixel < end; pixel += TILE_PIXELS) {
    const ptrdiff_t left = pixel * axis.stride - axis.before;
    if (left >= 0 && left + span <= axis.size && pixel + TILE_PIXELS <= end) {
      depthwise_tile(a, pixel, TILE_PIXELS, taps, stride, false);
    } else {
      depthwise_tile(a, pixel, at_most(end - pixel, TILE_PIXELS), taps, stride, true);
    }
  }
}

static void depthwise_pixels(const qnn_float_depthwise_args *arguments) {
  const qnn_float_depthwise_args a = *arguments;  // a copy that no store can alias
#ifndef FLOATS_portable
#define SHARING(width, step)                                                          \
  if (a.columns.taps == width && a.columns.stride == step && a.columns.dilation == 1) \
  return depthwise_row(&a, width, step)
  SHARING(3, 1);
  SHARING(3, 2);
  SHARING(5, 1);
  SHARING(5, 2);
  SHARING(7, 1);
#endif
  depthwise_row(&a, 0, 1);
}

// A dilated row is several interleaved ones without dilation, whose taps can share their loads.
static void float_depthwise(const qnn_float_depthwise_args *a) {
  const qnn_axis axis = a->columns;
  const ptrdiff_t gap = axis.dilation;
  if (gap == 1 || axis.stride > 1 || a->pixels < gap * TILE_PIXELS / 2) return depthwise_pixels(a);
  for (ptrdiff_t phase = 0; phase < gap; phase++) {
    const ptrdiff_t left = a->first + phase - axis.before, start = (left % gap + gap) % gap;
    qnn_float_depthwise_args own = *a;
    own.input = (const uint8_t *)((uintptr_t)a->input + start * axis.pitch);
    own.output += phase * a->output_pitch, own.output_pitch *= gap;
    own.first = 0, own.pixels = (a->pixels - phase + gap - 1) / gap;
    own.columns.size = (axis.size - start + gap - 1) / gap;
    own.columns.dilation = 1, own.columns.before = (start - left) / gap, own.columns.pitch *= gap;
    depthwise_pixels(&own);
  }
}
