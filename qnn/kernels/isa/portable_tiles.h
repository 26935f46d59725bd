// The portable kernels that multiply by weights.

enum { LANES = 8, DEPTHWISE_WIDTH = 16 };

QNN_INLINE void store_results(uint8_t *output, const uint32_t *acc, ptrdiff_t count,
                              qnn_requantization requantization) {
  if (requantization.result == QNN_TO_SUMS) {
    memcpy(output, acc, 4 * count);
    return;
  }
  for (ptrdiff_t i = 0; i < count; i++) {
    const float real = (float)(int32_t)acc[i] * requantization.multiplier[i];
    if (requantization.result == QNN_TO_FLOATS) {
      memcpy(output + 4 * i, &real, 4);
    } else {
      output[i] = round_to_byte(real, requantization.range);
    }
  }
}

static void gemm_words(const qnn_gemm_args *args) {
  const qnn_requantization *requantization = &args->requantization;
  for (ptrdiff_t row = 0; row < args->rows; row++) {
    uint32_t acc[LANES];  // unsigned, since Winograd's sums wrap
    memcpy(acc, requantization->bias, sizeof acc);
    const int16_t *weights = (const int16_t *)args->weights;
    for (ptrdiff_t run = 0; run < args->run_count; run++) {
      const int16_t *input =
          (const int16_t *)(args->input + args->input_rows[row] + args->run_offsets[run]);
      for (ptrdiff_t k = 0; k < args->run_bytes / 2; k++, weights += LANES) {
        _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) {
          acc[lane] += input[k] * weights[lane];
        }
      }
    }
    store_results(args->output + args->output_rows[row], acc, args->columns, *requantization);
  }
}

QNN_INLINE void add_tap(uint32_t *acc, const qnn_depthwise_args *args, const qnn_tap *tap,
                        ptrdiff_t y, ptrdiff_t source, ptrdiff_t start, const int16_t *weights) {
  uint8_t x[DEPTHWISE_WIDTH];
  memset(x, args->padding, sizeof x);
  if (y >= 0 && y < args->input_rows) {
    memcpy(x, args->input + y * args->input_pitch + source + tap->offset, sizeof x);
    if (start < tap->begin || start + DEPTHWISE_WIDTH > tap->end) {
      for (int i = 0; i < DEPTHWISE_WIDTH; i++) {
        if (start + i < tap->begin || start + i >= tap->end) x[i] = args->padding;
      }
    }
  }
  _Pragma("GCC unroll 1") for (int i = 0; i < DEPTHWISE_WIDTH; i++) acc[i] += x[i] * weights[i];
}

static void depthwise_words(const qnn_depthwise_args *args) {
  const qnn_requantization *requantization = &args->requantization;
  for (ptrdiff_t row = 0; row < args->rows; row++) {
    const ptrdiff_t top = args->first_row + row * args->stride;
    for (ptrdiff_t start = 0, source = 0, phase = 0, count; start < args->length; start += count) {
      const int16_t *weights = (const int16_t *)args->weights + phase * args->groups * args->height;
      uint32_t acc[DEPTHWISE_WIDTH];
      memcpy(acc, requantization->bias + phase, sizeof acc);
      for (ptrdiff_t group = 0; group < args->groups; group++) {
        for (int y = 0; y < args->height; y++, weights += DEPTHWISE_WIDTH) {
          add_tap(acc, args, args->taps + group, top + y, source + phase, start, weights);
        }
      }
      count = args->period - phase < DEPTHWISE_WIDTH ? args->period - phase : DEPTHWISE_WIDTH;
      qnn_requantization own = *requantization;
      own.multiplier += phase;
      store_results(args->output + row * args->output_pitch + start * result_bytes(own.result), acc,
                    count < args->length - start ? count : args->length - start, own);
      if ((phase += count) == args->period) phase = 0, source += args->input_period;
    }
  }
}

#define VECTOR_BYTES 16
typedef int16_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t sums __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t signed_sums __attribute__((vector_size(VECTOR_BYTES)));

QNN_INLINE words load_widened(const uint8_t *p) {
  return (words){p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]};
}

static void store_pixels(uint8_t *output, ptrdiff_t stride, ptrdiff_t pixels, ptrdiff_t channels,
                         const signed_sums *acc, const float *multiplier, qnn_result result,
                         qnn_output_range range) {
  const qnn_requantization requantization = {result, NULL, multiplier, range};
  for (ptrdiff_t x = 0; x < pixels; x++) {
    store_results(output + x * stride, (const uint32_t *)(acc + x), channels, requantization);
  }
}

#include "../winograd/transforms.h"
