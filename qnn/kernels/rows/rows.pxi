# Element-wise steps: a row kernel and its parameters, over operands with a contiguous last axis.

cdef enum:
    FUSED_CHUNK = 8192  # bytes that stay in L1 until the follower has had them


cdef class RowStep(LoopStep):
    """Without parameters of its own, it finds those of each row in its second input."""

    cdef qnn_row_kernel kernel
    cdef const void* parameters
    cdef ptrdiff_t period, tile_length, itemsize

    def __init__(self, isa, str kernel, parameters=None):
        """`parameters` are the bytes of the struct that isa/kernels.h declares for the kernel."""
        cdef const char* types
        self.kernel = qnn_find_row_kernel(self.kernels, kernel.encode(), &types)
        if not self.kernel:
            raise KeyError(kernel)
        self.types = types.decode()
        if parameters is not None:
            self.parameters = self.keep(np.frombuffer(parameters, np.uint8).copy(), np.uint8)

    def repeat(self, period, tile_length, itemsize):
        """Let the second input start again after every `period` elements of a row.

        The kernel reads it from a tile of whole periods, so a short period makes no short calls.
        """
        self.set(&self.period, period)
        self.set(&self.tile_length, tile_length)
        self.itemsize = itemsize
        self.need_scratch(tile_length * itemsize)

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
        cdef const uint8_t* b = self.operand_at(context, at, self.operand_count - 1)
        cdef uint8_t* output = self.operand_at(context, at, 0)
        cdef ptrdiff_t done = 0, phase = 0, chunk, unaligned = 0
        cdef ptrdiff_t longest = FUSED_CHUNK if self.follower else count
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
            self.operand(context, self.operand_count - 1) + start, count, self.parameters)
        self.finish(context, start, count)
