// The attention kernel, at one width.
// clang-format off: each header builds on those before it
#include "../rows/float_math.h"
#include "../attention/floats.h"
// clang-format on

void FLOAT_ENTRY(attention)(qnn_kernels *table) {
  table->attention = (qnn_attention_kernel){pack_head, attend, STRIP_WIDTH};
}
