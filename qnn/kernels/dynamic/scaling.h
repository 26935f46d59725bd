// The contract of the kernel that finishes the sums of a dynamic product; floats.h has the kernel.
#include <stddef.h>
#include <stdint.h>

// What becomes of `sum = Σ (x - zero point) * w`. Each operation rounds by itself.
typedef enum {
  QNN_UNSCALED,        // int32: sum
  QNN_SCALED_IN_TURN,  // float(sum) * weight scale * input scale + bias: DynamicLinear
  QNN_SCALED_AT_ONCE,  // float(sum) * (weight scale * input scale) + bias: ONNX's nodes
} qnn_scaling;

// Rows of `Σ (x - centre) * w`, to be finished in place. Rows have zero points and scales of their
// own if `range_step` is 1, and share the first if it is 0. Weight sums of NULL say that each row
// was centred at its zero point. The arrays of the columns hold whole vectors.
typedef struct {
  qnn_scaling scaling;
  uint8_t *sums;
  ptrdiff_t pitch, rows, columns;
  const uint8_t *zero_points, *input_scales;
  ptrdiff_t range_step;
  int centre;
  const int32_t *weight_sums;
  const float *weight_scales, *bias;
} qnn_scaling_args;
