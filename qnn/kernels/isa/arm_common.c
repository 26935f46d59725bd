// What every Armv8 CPU runs: the word tiles, Winograd's transforms and the row kernels.
#define ELEMENT QNN_WORDS
#define DEPTH 1
#define TILE_ROWS 4
#define TILE_VECTORS 4
// clang-format off: each header builds on those before it
#include "arm_vector.h"
#include "../matrix/arm.h"
#include "../depthwise/arm.h"
#include "../rows/arm.h"
#include "../pooling/arm.h"
// clang-format on

QNN_INLINE void start_sums(column_sums acc, const int32_t *bias) {
  acc[0] = acc[1] = acc[2] = acc[3] = vld1q_s32(bias);
}

QNN_INLINE void multiply_groups(column_sums *acc, const uint8_t *const *input, ptrdiff_t k,
                                const uint8_t *weights, const int bytes, const int rows,
                                const int vectors) {
  int16x8_t x[TILE_ROWS];
  QNN_UNROLL for (int r = 0; r < rows; r++)
    x[r] = (int16x8_t)load_first(input[r] + k, bytes);
  QNN_UNROLL for (int i = 0; i < bytes / 2 * vectors; i++) {
    const int16x4_t w = vld1_s16((const int16_t *)weights + i * LANES);
    const int lane = i / vectors;
    QNN_UNROLL for (int r = 0; r < rows; r++) {
      int32x4_t *sums = &acc[i % vectors][r];
      *sums = lane < 4 ? BY_LANE(vmlal_laneq_s16, lane, 0, *sums, w, x[r])
                       : BY_LANE(vmlal_laneq_s16, lane, 4, *sums, w, x[r]);
    }
  }
}

QNN_INLINE int32x4_t row_sums(const column_sums acc, const int row) { return acc[row]; }

typedef int16x8_t words;
typedef uint32x4_t sums;
typedef int32x4_t signed_sums;

QNN_INLINE words load_widened(const uint8_t *p) { return (words)vmovl_u8(vld1_u8(p)); }

QNN_INLINE void store_pixels(uint8_t *output, ptrdiff_t stride, ptrdiff_t pixels,
                             ptrdiff_t channels, const signed_sums *acc, const float *multiplier,
                             qnn_result result, qnn_output_range range) {
  if (result == QNN_TO_FLOATS) {
    QNN_UNROLL for (int x = 0; x < 4; x++) {
      const float32x4_t real = vcvtq_f32_s32(acc[x]) * vld1q_f32(multiplier);
      if (x < pixels) store_first(output + x * stride, (uint8x16_t)real, 4 * channels);
    }
    return;
  }
  const uint8x16_t bytes = requantize(acc, vld1q_f32(multiplier), broadcast_range(range));
  if (__builtin_expect(pixels == 4 && channels == LANES, 1)) {
    QNN_UNROLL for (int x = 0; x < 4; x++) {
      const uint32_t pixel = ((uint32x4_t)bytes)[x];
      memcpy(output + x * stride, &pixel, LANES);
    }
    return;
  }
  uint8x16_t rest = bytes;
  for (; pixels > 0; pixels--, output += stride, rest = vextq_u8(rest, rest, LANES)) {
    store_first(output, rest, channels);
  }
}

#include "../winograd/transforms.h"

const qnn_kernels qnn_arm_common = {
    .gemm[QNN_WORDS] = {GEMM_TILE, .multiply_adds_per_cycle = 4},
    .depthwise[QNN_WORDS] = {DEPTHWISE_TILE},
    .winograd_input = winograd_input,
    .winograd_output = winograd_output,
    .max_window = max_window,
    .average_window = average_window,
    .copy_runs = copy_runs,
    .blend_pixels = blend_pixels,
    .blend_rows = blend_rows,
    .arg_max = arg_max,
    .widen = widen,
    .lookup = lookup,
    .add = add,
    .multiply = multiply,
    .clamp = clamp,
    .quantize = quantize,
    .dequantize = dequantize,
};
