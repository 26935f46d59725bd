# Steps that give a row kernel a whole line of a tensor at a time; lines.py lays them out.

cdef enum:
    NORM_ROWS = 8  # that a norm takes at once, as far as L1 holds them and their results
    NORM_BYTES = 12 << 10


cdef class WholeRowStep(LoopStep):
    """The nest is over contiguous rows. A norm's scale and bias follow the input."""

    cdef qnn_row_kernel kernel
    cdef qnn_row_details details
    cdef ptrdiff_t length, result_bytes

    def __init__(self, isa, str kernel, length, result_bytes, divisor=1, kept=1, float epsilon=0):
        self.kernel, self.details.epsilon = find_row_kernel(self, kernel), epsilon
        self.set(&self.length, length)
        self.set(&self.result_bytes, result_bytes)
        self.set(&self.details.divisor, divisor)
        self.set(&self.details.kept, kept)

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef qnn_row_details details = self.details
        cdef uint8_t* output = self.operand_at(context, at, 0)
        cdef const uint8_t* input = self.operand_at(context, at, 1)
        cdef const uint8_t* scale = NULL
        cdef ptrdiff_t written = 0, finished = 0
        details.rows, details.stride = 1, self.loop.strides[self.loop.rank - 1][1]
        if self.operand_count > 2:
            scale = self.operand(context, 2)
            details.bias = self.operand(context, 3) if self.operand_count > 3 else NULL
            details.rows = max(1, min(<ptrdiff_t>NORM_ROWS, NORM_BYTES // self.result_bytes))
        while count:
            details.rows = min(details.rows, count)
            self.kernel(output + written, input, scale, self.length, &details)
            input += details.rows * details.stride
            written += details.rows * self.result_bytes
            count -= details.rows
            if written - finished >= TILE_BYTES or not count:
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
