# Element-wise steps: a row kernel and its parameters, over operands with a contiguous last axis.

cdef enum:
    FUSED_CHUNK = 8192  # bytes that stay in L1 until the follower has had them


cdef class RowStep(LoopStep):
    """Without parameters of its own, it finds those of each row in its second input."""

    cdef qnn_row_kernel kernel
    cdef const void* parameters
    cdef ptrdiff_t period, tile_length, itemsize

    def repeat(self, period, tile_length, itemsize):
        """Let the second input start again after every `period` elements of a row.

        The kernel reads it from a tile of whole periods, so a short period makes no short calls.
        """
        self.period, self.tile_length, self.itemsize = period, tile_length, itemsize
        self.scratch_bytes = tile_length * itemsize

    cdef void fill_tile(self, uint8_t* tile, const uint8_t* b, ptrdiff_t length) noexcept nogil:
        cdef ptrdiff_t filled = self.period * self.itemsize
        cdef ptrdiff_t size = min(length, self.tile_length) * self.itemsize
        if filled == 1:
            memset(tile, b[0], size)
            return
        memcpy(tile, b, filled)
        while filled < size:
            memcpy(tile + filled, tile, min(filled, size - filled))
            filled *= 2

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef const ptrdiff_t* strides = self.loop.strides[self.loop.rank - 1]
        cdef const uint8_t* b = self.operand_at(context, at, 2)
        cdef uint8_t* output = self.operand_at(context, at, 0)
        cdef ptrdiff_t done = 0, phase = 0, chunk, unaligned = 0
        cdef ptrdiff_t longest = count if self.follower is None else FUSED_CHUNK
        if self.period:
            phase, longest = at.index[self.loop.rank - 1] % self.period, self.tile_length
            self.fill_tile(context.scratch, b, phase + count)
            b = context.scratch
        elif count > FUSED_CHUNK:
            # After this many elements, no store straddles two cache lines.
            unaligned = <ptrdiff_t>(-<uintptr_t>output % CACHE_LINE) // strides[0]
        while done < count:
            chunk = unaligned or min(longest - phase, count - done)
            self.kernel(
                output + done * strides[0], self.operand_at(context, at, 1) + done * strides[1],
                b + done * strides[2] + phase * self.itemsize, chunk,
                self.parameters if self.parameters else <const void*>b)
            self.finish(context, at.offsets[0] + done, chunk)
            done, phase, unaligned = done + chunk, 0, 0

    cdef void run_range(self, const Context* context, ptrdiff_t start,
                        ptrdiff_t count) noexcept nogil:
        self.kernel(
            self.operand(context, 0) + start, self.operand(context, 1) + start,
            self.operand(context, 2) + start, count, self.parameters)
        self.finish(context, start, count)


cdef class LookupStep(RowStep):
    def __init__(self, isa, table):
        self.kernel, self.parameters = self.kernels.lookup, self.keep(table, np.uint8)


cdef class ClampStep(RowStep):
    cdef qnn_clamp clamp

    def __init__(self, isa, flip, low=0, high=255):
        self.clamp = qnn_clamp(flip, low, high)
        self.kernel, self.parameters = self.kernels.clamp, &self.clamp


cdef class AddStep(RowStep):
    cdef qnn_add add

    def __init__(self, isa, a_multiplier, b_multiplier, bias, shift, low, high):
        self.add = qnn_add(a_multiplier, b_multiplier, bias, shift, low, high)
        self.kernel, self.parameters = self.kernels.add, &self.add


cdef class MultiplyStep(RowStep):
    cdef qnn_multiply multiply

    def __init__(self, isa, a_zero_point, b_zero_point, multiplier, limits):
        self.multiply = qnn_multiply(a_zero_point, b_zero_point, multiplier, output_range(limits))
        self.kernel, self.parameters = self.kernels.multiply, &self.multiply


cdef class PReLUStep(MultiplyStep):
    def __init__(self, isa, zero_point, multiplier, limits):
        super().__init__(isa, zero_point, 0, multiplier, limits)
        self.kernel = self.kernels.prelu


cdef class ScaleAndShiftStep(MultiplyStep):
    def __init__(self, isa, zero_point, limits):
        super().__init__(isa, zero_point, 0, 0, limits)
        self.kernel = self.kernels.scale_and_shift


cdef class QuantizeStep(RowStep):
    cdef qnn_affine affine

    def __init__(self, isa, scale, zero_point):
        self.affine = qnn_affine(scale, zero_point, 0)
        self.kernel, self.parameters = self.kernels.quantize, &self.affine


cdef class DequantizeStep(RowStep):
    cdef qnn_affine affine

    def __init__(self, isa, scale, zero_point, flip):
        self.affine = qnn_affine(scale, zero_point, flip)
        self.kernel, self.parameters = self.kernels.dequantize, &self.affine


cdef class RowConversionStep(RowStep):
    """Quantize or dequantize with a qnn_affine for each row."""

    def __init__(self, isa, quantizes):
        self.kernel = self.kernels.quantize if quantizes else self.kernels.dequantize


cdef class ChannelConversionStep(RowStep):
    """Quantize or dequantize with a qnn_channel for each element."""

    cdef qnn_limits limits

    def __init__(self, isa, quantizes, low, high):
        self.limits = qnn_limits(low, high)
        self.parameters, self.kernel = &self.limits, self.kernels.dequantize_channels
        if quantizes:
            self.kernel = self.kernels.quantize_channels


cdef class InterleaveStep(LoopStep):
    """Take a byte from each of two to four planes in turn. The nest is over their rows."""

    cdef ptrdiff_t length
    cdef int planes

    def __init__(self, isa, length, planes):
        self.length, self.planes = length, planes

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef const ptrdiff_t* strides = self.loop.strides[self.loop.rank - 1]
        self.kernels.interleave(
            self.operand_at(context, at, 0), self.operand_at(context, at, 1), strides[1],
            self.operand_at(context, at, 2), strides[2], count, self.length, self.planes)
