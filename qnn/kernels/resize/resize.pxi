# Resizing. Tables give each output row and column the offsets of its inputs, and their weight.

cdef class ResizeStep(LoopStep):
    """The nest is over (image, output row)."""

    cdef const qnn_blend* rows
    cdef const qnn_blend* columns
    cdef ptrdiff_t width, channels

    def __init__(self, isa, rows, columns, width, channels):
        self.table(&self.rows, rows, np.intp)
        self.table(&self.columns, columns, np.intp)
        self.set(&self.width, width)
        self.set(&self.channels, channels)


cdef class NearestStep(ResizeStep):
    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef uint8_t* output = self.operand_at(context, at, 0)
        cdef const uint8_t* image = self.operand_at(context, at, 1)
        cdef const qnn_blend* rows = self.rows + at.index[1]
        cdef const qnn_blend* columns = self.columns
        cdef ptrdiff_t channels = self.channels, length = self.width * channels, y, x, c
        cdef const uint8_t* input
        for y in range(count):
            input = image + rows[y].first
            if y and rows[y].first == rows[y - 1].first:
                memcpy(output, output - length, length)
            elif channels == 4:  # a constant size saves a call
                for x in range(self.width):
                    memcpy(output + 4 * x, input + columns[x].first, 4)
            elif channels < 4:  # too few to be worth a call
                for c in range(channels):
                    for x in range(self.width):
                        output[x * channels + c] = input[columns[x].first + c]
            else:
                for x in range(self.width):
                    memcpy(output + x * channels, input + columns[x].first, channels)
            output += length


cdef class BilinearStep(ResizeStep):
    """Each input row is resized once, into scratch; output rows blend the latest two of those."""

    cdef qnn_average rounding

    def round_into(self, input_zero_point, ratio, limits, row_length):
        self.rounding = qnn_average(-128 * input_zero_point, ratio / 128, output_range(limits))
        self.types = "BB"
        self.need_scratch(((2 * row_length + QNN_SPARE_BYTES) // CACHE_LINE + 1) * 2 * CACHE_LINE)

    cdef void blend_pixels(self, uint8_t* row, const uint8_t* input) noexcept nogil:
        self.kernels.blend_pixels(<int16_t*>row, input, self.columns, self.width, self.channels)

    cdef void blend_rows(self, uint8_t* output, const uint8_t* first, const uint8_t* second,
                         int weight) noexcept nogil:
        self.kernels.blend_rows(output, <int16_t*>first, <int16_t*>second, weight,
                                self.width * self.channels, &self.rounding)

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef const uint8_t* image = self.operand_at(context, at, 1)
        cdef const qnn_blend* row
        cdef uint8_t* first = context.scratch
        cdef uint8_t* second = context.scratch + self.scratch_bytes // 2
        cdef const uint8_t* in_first = NULL
        cdef const uint8_t* in_second = NULL
        cdef ptrdiff_t length = self.width * self.channels, y
        for y in range(count):
            row = &self.rows[at.index[1] + y]
            if in_first != image + row.first == in_second:
                first, second, in_first, in_second = second, first, in_second, in_first
            if in_first != image + row.first:
                in_first = image + row.first
                self.blend_pixels(first, in_first)
            if row.weight and in_second != image + row.second:
                in_second = image + row.second
                self.blend_pixels(second, in_second)
            self.blend_rows(self.operand_at(context, at, 0) + y * length, first,
                            second if row.weight else first, row.weight)
            self.finish(context, at.offsets[0] + y * length, length)


cdef class FloatBilinearStep(BilinearStep):
    """Its channels are counted in bytes."""

    def __init__(self, isa, rows, columns, width, channels):
        super().__init__(isa, rows, columns, width, channels)
        self.types = "ff"
        self.need_scratch((width * channels // CACHE_LINE + 1) * 2 * CACHE_LINE)

    cdef void blend_pixels(self, uint8_t* row, const uint8_t* input) noexcept nogil:
        self.kernels.floats.blend_pixels(row, input, self.columns, self.width, self.channels)

    cdef void blend_rows(self, uint8_t* output, const uint8_t* first, const uint8_t* second,
                         int weight) noexcept nogil:
        self.kernels.floats.blend_rows(output, first, second, weight, self.width * self.channels)


cdef class ResampleStep(LoopStep):
    """The nest is over (image, output row), and each row is a weighted sum of consecutive ones."""

    cdef const Span* spans
    cdef const float* weights
    cdef ptrdiff_t taps, length
    cdef qnn_bounds bounds

    def __init__(self, isa, spans, weights, taps, length):
        """An output has a span of rows of `length` floats, and `taps` places for their weights."""
        self.table(&self.spans, spans, np.intp)
        self.table(&self.weights, weights, np.float32)
        self.set(&self.taps, taps)
        self.set(&self.length, length)
        self.bounds.low, self.bounds.high = -np.inf, np.inf
        self.types = "ff"

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef qnn_float_gemm_args arguments
        cdef ptrdiff_t y, first, size = 4 * self.length
        cdef Span span
        for y in range(count):
            span, first = self.spans[at.index[1] + y], 0
            arguments = plain_rows(&no_offset, &no_offset, 1, span.end - span.begin)
            arguments.input = <uint8_t*>(self.weights + (at.index[1] + y) * self.taps)
            arguments.bias, arguments.bounds, arguments.weight_stride = no_bias, &self.bounds, size
            while first < self.length:
                arguments.columns = min(self.length - first, <ptrdiff_t>QNN_FLOAT_PANEL)
                arguments.weights = self.operand_at(context, at, 1) + span.begin * size + 4 * first
                arguments.output = self.operand_at(context, at, 0) + y * size + 4 * first
                self.kernels.floats.gemm.run(&arguments)
                first += QNN_FLOAT_PANEL
        self.finish(context, at.offsets[0], count * size)
