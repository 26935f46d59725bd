// Every kernel in plain C: the definition that the tuned ones must match, and their fallback.
#include "kernels.h"
#include "../rows/plain.h"
#include "../rows/integers.h"
#include "../reductions/integers.h"
#include "../copies/transpose.h"

QNN_INLINE uint8_t clamp_byte(int64_t value, uint8_t low, uint8_t high) {
  return value < low ? low : value > high ? high : value;
}

#include "portable_tiles.h"

static void max_window(uint8_t *restrict output, const uint8_t *input, const qnn_window *window) {
  memset(output, 0, window->channels);
  for (ptrdiff_t y = 0; y < window->rows; y++) {
    for (ptrdiff_t x = 0; x < window->columns; x++) {
      const uint8_t *pixel = input + y * window->row_stride + x * window->column_stride;
      for (ptrdiff_t c = 0; c < window->channels; c++) {
        output[c] = pixel[c] > output[c] ? pixel[c] : output[c];
      }
    }
  }
}

static void average_window(uint8_t *output, const uint8_t *input, const qnn_window *window,
                           const qnn_average *average) {
  for (ptrdiff_t c = 0; c < window->channels; c++) {
    int64_t sum = average->bias;
    for (ptrdiff_t y = 0; y < window->rows; y++) {
      for (ptrdiff_t x = 0; x < window->columns; x++) {
        sum += input[y * window->row_stride + x * window->column_stride + c];
      }
    }
    output[c] = round_to_byte((float)sum * average->multiplier, average->range);
  }
}

static void copy_runs(uint8_t *output, ptrdiff_t output_stride, const uint8_t *input,
                      ptrdiff_t input_stride, ptrdiff_t count, ptrdiff_t bytes) {
  for (ptrdiff_t i = 0; i < count; i++) {
    memcpy(output + i * output_stride, input + i * input_stride, bytes);
  }
}

static void widen(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                  const void *parameters) {
  for (ptrdiff_t i = 0; i < count; i++) ((int16_t *)output)[i] = a[i];
}

static void lookup(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                   const void *parameters) {
  const uint8_t *table = parameters;
  for (ptrdiff_t i = 0; i < count; i++) output[i] = table[a[i]];
}

static void add(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                const void *parameters) {
  const qnn_add p = *(const qnn_add *)parameters;
  for (ptrdiff_t i = 0; i < count; i++) {
    const int64_t sum = a[i] * p.a_multiplier + b[i] * p.b_multiplier + p.bias;
    output[i] = clamp_byte(sum >> p.shift, p.low, p.high);
  }
}

static void multiply(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                     const void *parameters) {
  const qnn_multiply p = *(const qnn_multiply *)parameters;
  QNN_INDEPENDENT for (ptrdiff_t i = 0; i < count; i++) {
    const int32_t product = (a[i] - p.a_zero_point) * (b[i] - p.b_zero_point);
    output[i] = round_to_byte((float)product * p.multiplier, p.range);
  }
}

static void clamp(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                  const void *parameters) {
  const qnn_clamp p = *(const qnn_clamp *)parameters;
  for (ptrdiff_t i = 0; i < count; i++) output[i] = clamp_byte(a[i] ^ p.flip, p.low, p.high);
}

static void quantize(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                     const void *parameters) {
  const qnn_affine p = *(const qnn_affine *)parameters;
  for (ptrdiff_t i = 0; i < count; i++) {
    output[i] = round_to_byte(without_nan(float_at(a, i) / p.scale),
                              (qnn_output_range){p.zero_point, 0, 255});
  }
}

static void dequantize(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                       const void *parameters) {
  const qnn_affine p = *(const qnn_affine *)parameters;
  for (ptrdiff_t i = 0; i < count; i++) {
    const float real = (float)((a[i] ^ p.flip) - p.zero_point) * p.scale;
    memcpy(output + 4 * i, &real, 4);
  }
}

QNN_INLINE int16_t blend(int16_t first, int16_t second, int16_t weight) {
  return first + (((int16_t)(second - first) * weight + (1 << 14)) >> 15);
}

static void blend_pixels(int16_t *output, const uint8_t *input, const qnn_blend *blends,
                         ptrdiff_t pixels, ptrdiff_t channels) {
  for (ptrdiff_t x = 0; x < pixels; x++, output += channels) {
    const qnn_blend b = blends[x];
    QNN_INDEPENDENT for (ptrdiff_t c = 0; c < channels; c++) {
      output[c] = blend(input[b.first + c] << 7, input[b.second + c] << 7, b.weight);
    }
  }
}

static void blend_rows(uint8_t *output, const int16_t *first, const int16_t *second, int weight,
                       ptrdiff_t count, const qnn_average *average) {
  const qnn_average p = *average;
  for (ptrdiff_t i = 0; i < count; i++) {
    const int32_t sum = blend(first[i], second[i], weight) + (int32_t)p.bias;
    output[i] = round_to_byte((float)sum * p.multiplier, p.range);
  }
}

static void arg_max(int64_t *output, const uint8_t *input, ptrdiff_t rows, ptrdiff_t count) {
  for (ptrdiff_t row = 0; row < rows; row++) output[row] = find_maximum(input + row * count, count);
}

const qnn_kernels qnn_portable = {
    .gemm[QNN_WORDS] = {gemm_words, .rows = 1, .columns = LANES, .lanes = LANES, .depth = 1,
                        .multiply_adds_per_cycle = 4},
    .depthwise[QNN_WORDS] = {depthwise_words, .width = DEPTHWISE_WIDTH, .lanes = 4, .depth = 1},
    .winograd_input = winograd_input,
    .winograd_output = winograd_output,
    .max_window = max_window,
    .average_window = average_window,
    .copy_runs = copy_runs,
    .transpose = transpose,
    .widen = widen,
    .lookup = lookup,
    .add = add,
    .clamp = clamp,
    .quantize = quantize,
    .dequantize = dequantize,
    .interleave = interleave,
    .blend_pixels = blend_pixels,
    .blend_rows = blend_rows,
    .arg_max = arg_max,
    .multiply = multiply,
    .prelu = prelu,
    .scale_and_shift = scale_and_shift,
    .quantize_channels = quantize_channels,
    .dequantize_channels = dequantize_channels,
#define ENTRY(name, types) .name = name##_row,
    QNN_PLAIN_KERNELS(ENTRY)};
