# Quantizing floats by their own range: that of each row, of each sample or of a whole tensor.

from libc.float cimport FLT_MAX, FLT_MIN
from libc.math cimport NAN

cdef extern from "kernels/dynamic/ranges.h" nogil:
    void qnn_raise_to(uint32_t*, uint32_t)
    uint32_t qnn_count_up(uint32_t*, uint32_t)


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


cdef class QuantizeRowsStep(RowStep):
    """Quantize each row as soon as it is whole. It can follow the step that makes the floats.

    The output holds all rows' counts, then their scales, their zero points and their bytes. A count
    starts at 0, and says how much there is of a row that is made in parts.
    """

    cdef ptrdiff_t length, scales, zero_points, values

    def __init__(self, isa, size, length, scales, zero_points, values):
        """The last three are offsets in the output."""
        self.cover(size, (0, 4))
        self.length, self.types = length, ".f"
        self.set(&self.scales, scales)
        self.set(&self.zero_points, zero_points)
        self.set(&self.values, values)

    cdef void apply(self, uint8_t** at, ptrdiff_t start, ptrdiff_t count,
                    Span whole) noexcept nogil:
        cdef ptrdiff_t length = self.length, row = start // length, first = row * length, part
        cdef const uint8_t* input = at[1] - 4 * start
        cdef float bounds[2]
        cdef qnn_affine grid
        while first < whole.end and min(first + length, whole.end) <= start + count:
            part = min(first + length, whole.end) - max(first, whole.begin)
            if part == length or qnn_count_up(<uint32_t*>at[0] + row, part) == <uint32_t>length:
                self.kernels.float_range(bounds, input + 4 * first, length)
                grid = own_grid(bounds)
                self.kernels.quantize(
                    at[0] + self.values + first, input + 4 * first, NULL, length, &grid)
                memcpy(at[0] + self.scales + 4 * row, &grid.scale, 4)
                at[0][self.zero_points + row] = grid.zero_point
            row, first = row + 1, first + length


cdef class RangeStep(RowStep):
    """Widen the bounds of each `length` floats. It can follow the step that makes them.

    The output starts as zeros. As unsigned words, both of `float_range`'s bounds only grow.
    """

    cdef ptrdiff_t length

    def __init__(self, isa, size, length):
        self.cover(size, (0, 4))
        self.set(&self.length, length)
        self.types = ".f"

    cdef void apply(self, uint8_t** at, ptrdiff_t start, ptrdiff_t count,
                    Span whole) noexcept nogil:
        cdef ptrdiff_t sample = 0 if start < self.length else start // self.length, done = 0, part
        cdef uint32_t found[2]
        while done < count:
            part = min(count - done, (sample + 1) * self.length - start - done)
            self.kernels.float_range(<float*>found, at[1] + 4 * done, part)
            qnn_raise_to(<uint32_t*>at[0] + 2 * sample, found[0])
            qnn_raise_to(<uint32_t*>at[0] + 2 * sample + 1, found[1])
            sample, done = sample + 1, done + part


cdef class QuantizeSamplesStep(Step):
    """Quantize `count` times `length` floats.

    The operands are the bytes, the scales, the zero points, the floats and a RangeStep's bounds.
    """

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
