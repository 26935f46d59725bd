# Max and average pooling. Windows are clipped to the input beforehand, so padding is never read.

# One row of the tables that pooling.py builds, for each output row and each output column.
cdef struct Extent:
    ptrdiff_t offset, count, divisor


cdef class PoolStep(LoopStep):
    """The nest is over (image, output row, output column). Without a range it takes maxima."""

    cdef const Extent* rows
    cdef const Extent* columns
    cdef qnn_window window
    cdef qnn_output_range range
    cdef bint averages
    cdef float ratio
    cdef int64_t input_zero_point
    cdef Span joined
    cdef ptrdiff_t joined_stride

    def __init__(self, isa, rows, columns, channels, row_stride, column_stride):
        self.types = "BB"
        self.table(&self.rows, rows, np.intp)
        self.table(&self.columns, columns, np.intp)
        self.set(&self.window.channels, channels)
        self.set(&self.window.row_stride, row_stride)
        self.set(&self.window.column_stride, column_stride)

    def average(self, input_zero_point, ratio, limits):
        self.averages, self.range = True, output_range(limits)
        self.input_zero_point, self.ratio = input_zero_point, ratio

    def join(self, begin, end, stride, channels):
        """Pool these columns, whose windows are alike and `stride` bytes apart, as one pixel.

        It has a channel for every input byte under them, so vectors are full however few the real
        channels are. Where the stride skips pixels, their results are dropped afterwards.
        """
        self.set(&self.joined.begin, begin)
        self.set(&self.joined.end, end)
        self.set(&self.joined_stride, stride)
        self.need_scratch((end - begin) * stride * (stride != channels))

    cdef void pool(self, uint8_t* output, const uint8_t* input, const qnn_window* window,
                   ptrdiff_t divisor) noexcept nogil:
        cdef qnn_average average
        if self.averages:
            average.bias = -self.input_zero_point * window.rows * window.columns
            average.multiplier, average.range = self.ratio / <float>divisor, self.range
            self.kernels.average_window(output, input, window, &average)
        else:
            self.kernels.max_window(output, input, window)

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef const Extent* row = &self.rows[at.index[1]]
        cdef const Extent* column
        cdef uint8_t* output = self.operand_at(context, at, 0)
        cdef const uint8_t* input = self.operand_at(context, at, 1) + row.offset
        cdef uint8_t* target
        cdef qnn_window window = self.window
        cdef ptrdiff_t index = at.index[2], end = index + count, channels = window.channels, pixels
        window.rows = row.count
        while index < end:
            column, pixels = &self.columns[index], 1
            if self.joined.begin <= index < self.joined.end:
                pixels = min(self.joined.end, end) - index
            window.columns = column.count
            window.channels = (pixels - 1) * self.joined_stride + channels
            target = output if window.channels == pixels * channels else context.scratch
            self.pool(target, input + column.offset, &window, row.divisor * column.divisor)
            if target != output:
                self.kernels.copy_runs(
                    output, channels, target, self.joined_stride, pixels, channels)
            index += pixels
            output += pixels * channels
        self.finish(context, at.offsets[0], count * channels)


cdef class FloatPoolStep(PoolStep):
    """Its channels are counted in bytes."""

    def __init__(self, isa, rows, columns, channels, row_stride, column_stride, averages):
        super().__init__(isa, rows, columns, channels, row_stride, column_stride)
        self.types, self.averages = "ff", averages

    cdef void pool(self, uint8_t* output, const uint8_t* input, const qnn_window* window,
                   ptrdiff_t divisor) noexcept nogil:
        if self.averages:
            self.kernels.floats.average_window(output, input, window, divisor)
        else:
            self.kernels.floats.max_window(output, input, window)
