# Quantizing floats by their own range: that of each row, of each sample or of a whole tensor.
#
# A step that quantizes has as operands the bytes, their scales, their zero points and the floats.

from libc.float cimport FLT_MAX, FLT_MIN
from libc.math cimport NAN

cdef extern from "kernels/dynamic/ranges.h" nogil:
    void qnn_raise_to(uint32_t*, uint32_t)

cdef enum:
    # Rows are taken a few at a time, so that one's divisions overlap the search in the next.
    RANGED_ROWS = 8
    RANGED_FLOATS = 4096  # they stay in L1 between the search and the rounding


cdef inline qnn_affine centred_grid(float low, float scale) noexcept nogil:
    """Return the grid of this scale that starts at `low`. A NaN gives the zero point 0."""
    cdef float steps = -low / scale, to_even = 12582912  # adding 1.5 * 2^23 rounds to an integer
    steps = (min(steps, <float>255) + to_even) - to_even if steps > 0 else <float>0
    return qnn_affine(scale, <uint8_t><int>steps, 0)


cdef inline qnn_affine own_grid(const float* bounds) noexcept nogil:
    """That of DynamicLinear and DynamicConv. NaN or infinity gives the scale NaN."""
    cdef float scale = <float>((<double>bounds[1] - <double>bounds[0]) / 255)
    return centred_grid(bounds[0], max(scale, FLT_MIN) if scale <= FLT_MAX else <float>NAN)


cdef inline qnn_affine onnx_grid(const float* bounds) noexcept nogil:
    """That of DynamicQuantizeLinear. Only zeros, or a NaN, give the scale 1."""
    cdef float width = bounds[1] - bounds[0]
    return centred_grid(bounds[0], width / <float>255) if width > 0 else qnn_affine(1, 0, 0)


cdef class QuantizeRowsStep(LoopStep):
    """The nest is over rows."""

    cdef ptrdiff_t length

    def __init__(self, isa, length):
        self.length, self.types = length, "BfBf"

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef uint8_t* output = self.operand_at(context, at, 0)
        cdef float* scales = <float*>self.operand_at(context, at, 1)
        cdef uint8_t* zero_points = self.operand_at(context, at, 2)
        cdef const uint8_t* input = self.operand_at(context, at, 3)
        cdef ptrdiff_t row, rows, length = self.length, stride = self.loop.strides[0][3]
        cdef ptrdiff_t together = min(1 + RANGED_FLOATS // length, <ptrdiff_t>RANGED_ROWS)
        cdef qnn_affine grids[RANGED_ROWS]
        cdef float bounds[2]
        while count:
            rows = min(count, together)
            for row in range(rows):
                self.kernels.float_range(bounds, input + row * stride, length)
                grids[row] = own_grid(bounds)
            for row in range(rows):
                self.kernels.quantize(output, input, NULL, length, &grids[row])
                scales[row], zero_points[row] = grids[row].scale, grids[row].zero_point
                output, input = output + length, input + stride
            scales, zero_points, count = scales + rows, zero_points + rows, count - rows


cdef class RangeStep(RowStep):
    """Widen the bounds of each `length` floats. It can follow the step that makes them.

    The output starts as zeros. As unsigned words, both of `float_range`'s bounds only grow.
    """

    cdef ptrdiff_t length

    def __init__(self, isa, size, length):
        self.cover(size, (0, 4))
        self.set(&self.length, length)
        self.types = ".f"

    cdef void apply(self, uint8_t** at, ptrdiff_t start, ptrdiff_t count) noexcept nogil:
        cdef ptrdiff_t sample = 0 if start < self.length else start // self.length, done = 0, part
        cdef uint32_t found[2]
        while done < count:
            part = min(count - done, (sample + 1) * self.length - start - done)
            self.kernels.float_range(<float*>found, at[1] + 4 * done, part)
            qnn_raise_to(<uint32_t*>at[0] + 2 * sample, found[0])
            qnn_raise_to(<uint32_t*>at[0] + 2 * sample + 1, found[1])
            sample, done = sample + 1, done + part


cdef class QuantizeSamplesStep(Step):
    """Quantize `count` times `length` floats. A last operand holds what a RangeStep has found."""

    cdef ptrdiff_t count, length
    cdef bint is_onnx

    def __init__(self, isa, count, length, is_onnx):
        self.set(&self.count, count)
        self.set(&self.length, length)
        self.is_onnx, self.types = is_onnx, "BfBf"

    cdef void run(self, const Context* context) noexcept nogil:
        cdef Span mine = share(self.count * self.length, 256, context.thread, context.team)
        cdef const float* bounds
        cdef ptrdiff_t sample, begin, end
        cdef qnn_affine grid
        for sample in range(self.count):
            bounds = <float*>self.operand(context, 4) + 2 * sample
            grid = onnx_grid(bounds) if self.is_onnx else own_grid(bounds)
            begin = max(mine.begin, sample * self.length)
            end = min(mine.end, (sample + 1) * self.length)
            if begin < end:
                self.kernels.quantize(
                    self.operand(context, 0) + begin, self.operand(context, 3) + 4 * begin, NULL,
                    end - begin, &grid)
            if context.thread == 0:
                memcpy(self.operand(context, 1) + 4 * sample, &grid.scale, 4)
                self.operand(context, 2)[sample] = grid.zero_point
