// Winograd F(4x4, 3x3) on floats, at the points 0, +-NEAR, +-FAR and infinity.
//
// These points give half the error of the usual 1 and 2, and with fused multiply-adds they
// cost no more. Every constant below is exact. winograd/floating.py transforms the weights.

#define NEAR 0.625f
#define FAR 1.5f

QNN_INLINE floats times_plus(float factor, floats a, floats b) {
  return fused(splat(factor), a, b);
}

QNN_INLINE void spread_six(floats *out, const int step, const floats d[6]) {
  const float near2 = NEAR * NEAR, far2 = FAR * FAR;
  const floats near_even = times_plus(-far2, d[2], d[4]), near_odd = times_plus(-far2, d[1], d[3]);
  const floats far_even = times_plus(-near2, d[2], d[4]), far_odd = times_plus(-near2, d[1], d[3]);
  out[0] = times_plus(near2 * far2, d[0], times_plus(-(near2 + far2), d[2], d[4]));
  out[step] = times_plus(NEAR, near_odd, near_even);
  out[2 * step] = times_plus(-NEAR, near_odd, near_even);
  out[3 * step] = times_plus(FAR, far_odd, far_even);
  out[4 * step] = times_plus(-FAR, far_odd, far_even);
  out[5 * step] = times_plus(near2 * far2, d[1], times_plus(-(near2 + far2), d[3], d[5]));
}

QNN_INLINE void gather_four(floats *out, const int step, const floats m[6]) {
  const floats near_sum = m[1] + m[2], near_gap = m[1] - m[2];
  const floats far_sum = m[3] + m[4], far_gap = m[3] - m[4];
  out[0] = m[0] + near_sum + far_sum;
  out[step] = times_plus(FAR, far_gap, NEAR * near_gap);
  out[2 * step] = times_plus(FAR * FAR, far_sum, NEAR * NEAR * near_sum);
  out[3 * step] =
      times_plus(FAR * FAR * FAR, far_gap, times_plus(NEAR * NEAR * NEAR, near_gap, m[5]));
}

// It reads and writes `channels` rounded up to whole vectors.
static void float_winograd_input(uint8_t *transformed, ptrdiff_t pitch, const uint8_t *input,
                                 const ptrdiff_t *pixels, ptrdiff_t channels) {
  for (ptrdiff_t c = 0; c < 4 * channels; c += VECTOR_BYTES) {
    floats half[36], six[6];
    QNN_UNROLL for (int y = 0; y < 6; y++) {
      QNN_UNROLL for (int x = 0; x < 6; x++)
        six[x] = load_floats((const void *)((uintptr_t)input + c + pixels[6 * y + x]));
      spread_six(half + y, 6, six);
    }
    uint8_t *point = transformed + c;
    QNN_UNROLL for (int x = 0; x < 6; x++) {
      spread_six(six, 1, half + 6 * x);
      QNN_UNROLL for (int y = 0; y < 6; y++, point += pitch) {
        __asm__("" : "+r"(point));  // one running pointer, not 36 spilled ones
        store_floats(point, six[y]);
      }
    }
  }
}

static float direct_sum(const qnn_winograd_finish *f, int y, int x, ptrdiff_t column) {
  const ptrdiff_t *strides = f->weight_strides;
  floats sum = splat(f->bias[column]);
  for (int tap = 0; tap < 9; tap++) {
    const uintptr_t pixel = (uintptr_t)f->input + f->pixels[6 * (y + tap / 3) + x + tap % 3];
    const uint8_t *w =
        f->weights + column * strides[0] + tap / 3 * strides[1] + tap % 3 * strides[2];
    for (ptrdiff_t c = 0; c < f->depth && sum[0] == sum[0]; c++) {
      sum = fused(load_splat((const void *)(pixel + 4 * c)), load_splat(w + c * strides[3]), sum);
    }
  }
  return canonical(sum)[0];
}

// The transforms spread one infinity or NaN over outputs whose windows do not hold it.
static __attribute__((noinline)) void repair(floats *outputs, const qnn_winograd_finish *f,
                                             ptrdiff_t column, ptrdiff_t lanes) {
  for (int i = 0; i < 16; i++) {
    for (int lane = 0; lane < lanes; lane++) {
      if (!__builtin_isfinite(outputs[i][lane]))
        outputs[i][lane] = direct_sum(f, i / 4, i % 4, column + lane);
    }
  }
}

// The sums, like the transformed inputs, are in the order [x][y].
static void float_winograd_output(uint8_t *output, const qnn_window *window, const uint8_t *sums,
                                  ptrdiff_t pitch, const qnn_winograd_finish *f) {
  const qnn_window w = *window;
  const floats low = splat(f->bounds.low), high = splat(f->bounds.high);
  for (ptrdiff_t c = 0; c < w.channels; c += FLOAT_LANES) {
    const ptrdiff_t lanes = at_most(w.channels - c, FLOAT_LANES);
    const uint8_t *point = sums + 4 * c;
    floats half[24], six[6], out[16];
    QNN_UNROLL for (int x = 0; x < 6; x++) {
      QNN_UNROLL for (int y = 0; y < 6; y++, point += pitch) {
        __asm__("" : "+r"(point));
        six[y] = load_floats(point);
      }
      gather_four(half + x, 6, six);
    }
    const floats bias = load_floats(f->bias + c);
    floats total[4];  // not finite if any output is not
    QNN_UNROLL for (int y = 0; y < 4; y++) {
      floats *row = out + 4 * y;
      gather_four(row, 1, half + 6 * y);
      QNN_UNROLL for (int x = 0; x < 4; x++)
        row[x] += bias;
      total[y] = (row[0] + row[1]) + (row[2] + row[3]);
    }
    if (__builtin_expect(any_lane(is_nan(((total[0] + total[1]) + (total[2] + total[3])) * 0)),
                         0)) {
      floats repaired[16];
      QNN_UNROLL for (int i = 0; i < 16; i++)
        repaired[i] = out[i];
      repair(repaired, f, c, lanes);
      QNN_UNROLL for (int i = 0; i < 16; i++)
        out[i] = repaired[i];
    }
    QNN_UNROLL for (int y = 0; y < 4; y++) {
      QNN_UNROLL for (int x = 0; x < 4; x++) {
        if (y >= w.rows || x >= w.columns) break;
        store_some(output + y * w.row_stride + x * w.column_stride + 4 * c,
                   clamped(out[4 * y + x], low, high), lanes);
      }
    }
  }
}
