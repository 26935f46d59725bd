// The table of one x86 instruction set. The including file sets TABLE, VECTOR_BYTES and VNNI.
// clang-format off: each header builds on those before it
#include "x86_vector.h"
#include "x86_tiles.h"
#include "../rows/x86.h"
#include "../rows/plain.h"
#include "../pooling/x86.h"
#include "../resize/x86.h"
#include "../copies/transpose.h"
// clang-format on

const qnn_kernels TABLE = {
    TILES,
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
};
