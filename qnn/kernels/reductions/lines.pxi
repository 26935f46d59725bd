# Steps that give a row kernel a whole line of a tensor at a time; lines.py lays them out.

cdef class WholeRowStep(LoopStep):
    """The nest is over contiguous rows. A norm's scale and bias follow the input."""

    cdef qnn_row_kernel kernel
    cdef qnn_row_details details
    cdef ptrdiff_t length, result_bytes

    def __init__(self, isa, str kernel, length, result_bytes, divisor=1, float epsilon=0):
        self.kernel, self.details.epsilon = find_row_kernel(self, kernel), epsilon
        self.set(&self.length, length)
        self.set(&self.result_bytes, result_bytes)
        self.set(&self.details.divisor, divisor)

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef qnn_row_details details = self.details
        cdef uint8_t* output = self.operand_at(context, at, 0)
        cdef const uint8_t* input = self.operand_at(context, at, 1)
        cdef const uint8_t* scale = self.operand(context, 2) if self.operand_count > 2 else NULL
        cdef ptrdiff_t row, written = 0, finished = 0
        cdef ptrdiff_t stride = self.loop.strides[self.loop.rank - 1][1]
        details.bias = self.operand(context, 3) if self.operand_count > 3 else NULL
        for row in range(count):
            self.kernel(output + written, input + row * stride, scale, self.length, &details)
            written += self.result_bytes
            if written - finished >= TILE_BYTES or row == count - 1:
                self.finish(context, at.offsets[0] + finished, written - finished)
                finished = written


cdef class ColumnStep(LoopStep):
    """Reduce columns of floats. The nest is over the output, and contiguous in the input."""

    cdef qnn_row_kernel kernel
    cdef qnn_row_details details

    def __init__(self, isa, str kernel, rows, stride, divisor):
        self.kernel = find_row_kernel(self, kernel)
        self.set(&self.details.rows, rows)
        self.set(&self.details.stride, stride)
        self.set(&self.details.divisor, divisor)

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        self.kernel(self.operand_at(context, at, 0), self.operand_at(context, at, 1), NULL, count,
                    &self.details)
        self.finish(context, at.offsets[0], 4 * count)
