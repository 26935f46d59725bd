# Quantizing floats by their own range: that of each row, or that of a whole tensor.
#
# The operands of both kinds are the bytes, their scales, their zero points, and the floats.

from libc.float cimport FLT_MAX, FLT_MIN
from libc.math cimport NAN

cdef enum:
    RANGE_PIECE = 4096  # floats; they stay in L1 between the search and the rounding
    RANGED_TOGETHER = 8  # rows, so that one's divisions overlap the search in the next

PIECE_OF_RANGE = RANGE_PIECE


cdef inline qnn_affine centred_grid(float low, float scale) noexcept nogil:
    """Return the grid of this scale that starts at `low`. A NaN gives the zero point 0."""
    cdef float steps = -low / scale, to_even = 12582912  # adding 1.5 * 2^23 rounds to an integer
    steps = (min(steps, <float>255) + to_even) - to_even if steps > 0 else <float>0
    return qnn_affine(scale, <uint8_t><int>steps, 0)


cdef class QuantizeRowsStep(LoopStep):
    """The nest is over rows. One that holds NaN or infinity gets the scale NaN."""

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
        cdef ptrdiff_t together = min(1 + RANGE_PIECE // length, <ptrdiff_t>RANGED_TOGETHER)
        cdef qnn_affine grids[RANGED_TOGETHER]
        cdef float bounds[2]
        cdef float scale
        while count:
            rows = min(count, together)
            for row in range(rows):
                self.kernels.float_range(bounds, input + row * stride, length)
                scale = <float>((<double>bounds[1] - <double>bounds[0]) / 255)
                grids[row] = centred_grid(
                    bounds[0], max(scale, FLT_MIN) if scale <= FLT_MAX else <float>NAN)
            for row in range(rows):
                self.kernels.quantize(output, input, NULL, length, &grids[row])
                scales[row], zero_points[row] = grids[row].scale, grids[row].zero_point
                output, input = output + length, input + stride
            scales, zero_points, count = scales + rows, zero_points + rows, count - rows


cdef class RangesStep(Step):
    """Write the lowest and the highest of each piece of some contiguous floats."""

    cdef ptrdiff_t size

    def __init__(self, isa, size):
        self.set(&self.size, size)
        self.types = "ff"

    cdef void run(self, const Context* context) noexcept nogil:
        cdef Span mine = share(self.size, RANGE_PIECE, context.thread, context.team)
        while mine.begin < mine.end:
            self.kernels.float_range(
                <float*>self.operand(context, 0) + mine.begin // RANGE_PIECE * 2,
                self.operand(context, 1) + 4 * mine.begin,
                min(mine.end - mine.begin, <ptrdiff_t>RANGE_PIECE))
            mine.begin += RANGE_PIECE


cdef class QuantizeTensorStep(Step):
    """ONNX's DynamicQuantizeLinear. A last operand holds what a RangesStep has found."""

    cdef ptrdiff_t size

    def __init__(self, isa, size):
        self.set(&self.size, size)
        self.types = "BfBff"

    cdef void run(self, const Context* context) noexcept nogil:
        cdef Span mine = share(self.size, RANGE_PIECE, context.thread, context.team)
        cdef float bounds[2]
        self.kernels.float_range(
            bounds, self.operand(context, 4), 2 * ceil_div(self.size, RANGE_PIECE))
        cdef float width = bounds[1] - bounds[0]
        cdef qnn_affine grid = centred_grid(bounds[0], width / <float>255)
        if not width > 0:  # only zeros, or a NaN
            grid = qnn_affine(1, 0, 0)
        self.kernels.quantize(
            self.operand(context, 0) + mine.begin, self.operand(context, 3) + 4 * mine.begin, NULL,
            mine.end - mine.begin, &grid)
        if context.thread == 0:
            memcpy(self.operand(context, 1), &grid.scale, 4)
            self.operand(context, 2)[0] = grid.zero_point
