// The input and output transforms of exact integer Winograd F(4x4, 3x3), for any vector width.
//
// The weight transform is scaled by 24, its last row by 6, which the output transform makes up.
// Sums wrap modulo 2^32 and come out as 576 * acc; multiplying by the inverse of 9 and shifting
// by 6 returns acc wherever |acc| < 2^25, which the caller proves from the weights. Inputs are
// centred on 128 to halve that bound.
//
// The including file defines VECTOR_BYTES, the vector types `words` (int16), `sums` (uint32) and
// `signed_sums`, and:
//   load_widened(bytes)                one vector of words
//   store_pixels(...)                  requantize and store four pixels, one vector of sums each

QNN_INLINE void transform_input(words *d, int step) {
  const words d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step], d4 = d[4 * step];
  const words even = d4 - d2, odd = (d3 - d1) * 2;
  const words far_even = d4 - d2 * 4, far_odd = d3 - d1 * 4;
  d[0] = (d0 - d2) * 4 + even;
  d[step] = far_even + far_odd;
  d[2 * step] = far_even - far_odd;
  d[3 * step] = even + odd;
  d[4 * step] = even - odd;
  d[5 * step] = d[5 * step] - d3 - odd * 2;
}

QNN_INLINE void transform_output(sums *m, int step) {
  const sums inner_sum = m[step] + m[2 * step], inner_gap = m[step] - m[2 * step];
  const sums outer_sum = m[3 * step] + m[4 * step], outer_gap = m[3 * step] - m[4 * step];
  m[0] += inner_sum + outer_sum;
  m[step] = inner_gap + (outer_gap << 1);
  m[2 * step] = inner_sum + (outer_sum << 2);
  m[3 * step] = inner_gap + (outer_gap << 3) + (m[5 * step] << 2);
}

static void winograd_input(uint8_t *transformed, ptrdiff_t pitch, const uint8_t *input,
                           const ptrdiff_t *pixels, ptrdiff_t channels) {
  for (ptrdiff_t channel = 0; channel < channels; channel += VECTOR_BYTES / 2) {
    words d[36];
    QNN_UNROLL for (int x = 0; x < 6; x++) {
      QNN_UNROLL for (int y = 0; y < 6; y++) {
        d[6 * y + x] = load_widened(input + pixels[6 * y + x] + channel);
      }
      transform_input(d + x, 6);
    }
    uint8_t *target = transformed + 2 * channel;
    QNN_UNROLL for (int y = 0; y < 6; y++) {
      transform_input(d + 6 * y, 1);
      // A constant input reaches only element (1, 1), times 36, so the centring happens there.
      if (y == 1) d[7] -= 36 * 128;
      QNN_UNROLL for (int x = 0; x < 6; x++, target += pitch) {
        memcpy(target, &d[6 * y + x], VECTOR_BYTES);
      }
    }
  }
}

static void winograd_output(uint8_t *restrict output, const qnn_window *tile,
                            const uint8_t *products, ptrdiff_t pitch,
                            const qnn_requantization *requantization) {
  const uint32_t inverse_of_9 = 0x38E38E39;
  const ptrdiff_t lanes = VECTOR_BYTES / 4;
  const qnn_window window = *tile;
  const qnn_requantization parameters = *requantization;
  for (ptrdiff_t channel = 0; channel < window.channels; channel += lanes) {
    sums m[36];
    const uint8_t *source = products + 4 * channel;
    QNN_UNROLL for (int y = 0; y < 6; y++) {
      QNN_UNROLL for (int x = 0; x < 6; x++, source += pitch) {
        memcpy(&m[6 * y + x], source, VECTOR_BYTES);
      }
      transform_output(m + 6 * y, 1);
    }
    QNN_UNROLL for (int x = 0; x < 4; x++)
      transform_output(m + x, 6);

    signed_sums bias;
    memcpy(&bias, parameters.bias + channel, VECTOR_BYTES);
    const ptrdiff_t count = window.channels - channel < lanes ? window.channels - channel : lanes;
    QNN_UNROLL for (int y = 0; y < 4; y++) {
      if (y >= window.rows) break;
      signed_sums acc[4];
      QNN_UNROLL for (int x = 0; x < 4; x++) {
        acc[x] = ((signed_sums)(m[6 * y + x] * inverse_of_9) >> 6) + bias;
      }
      store_pixels(output + y * window.row_stride + channel * result_bytes(parameters.result),
                   window.column_stride, window.columns, count, acc,
                   parameters.multiplier + channel, parameters.result, parameters.range);
    }
  }
}
