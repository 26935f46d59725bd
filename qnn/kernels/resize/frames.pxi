# A camera frame to a model's input in one pass: resize, pad, and map each channel through a table.

cdef class FrameStep(LoopStep):
    """The nest is over (image, output row). The input points to the lowest byte of a pixel."""

    cdef qnn_taps rows, columns
    cdef const uint8_t* tables
    cdef ptrdiff_t top, bottom, left, right, width  # of the picture in the output, and the whole
    cdef ptrdiff_t row_stride, row_bytes, pitch, channels, channel_step
    cdef uint8_t fill

    def __init__(self, isa, tables, fill, rows, columns):
        """`rows` and `columns` are each the starts, the weights and the number of taps."""
        self.tables, self.fill = <uint8_t*>self.keep(tables, np.uint8), fill
        self.channels, self.types = len(tables), "BB"
        self.set_taps(&self.rows, rows)
        self.set_taps(&self.columns, columns)

    cdef void set_taps(self, qnn_taps* taps, given) except *:
        self.table(&taps.starts, given[0], np.intp)
        self.table(&taps.weights, given[1], np.float32)
        self.set(&taps.count, given[2])

    def place(self, frame_width, strides, corner, sizes, width):
        """Take the frame's last three strides, and the picture's place in rows of `width`."""
        self.set(&self.row_stride, strides[0])
        self.pitch, self.channel_step, self.width = strides[1], strides[2], width
        row_bytes = (frame_width - 1) * self.pitch + self.channels
        self.set(&self.row_bytes, row_bytes)
        self.set(&self.top, corner[0])
        self.set(&self.left, corner[1])
        self.set(&self.bottom, corner[0] + sizes[0])
        self.set(&self.right, corner[1] + sizes[1])
        self.need_scratch(16 * width + 4 * row_bytes + 12)

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef uint8_t* output = self.operand_at(context, at, 0)
        cdef int32_t* pixels = <int32_t*>context.scratch
        cdef float* line = <float*>(pixels + 4 * self.width)
        # x86 and Arm keep a number's lowest byte first.
        cdef const uint8_t* first = context.scratch + 4 * (self.channels - 1) * (
            self.channel_step < 0)
        cdef ptrdiff_t y
        memset(line + self.row_bytes, 0, 12)
        memset(pixels, self.fill, 16 * self.width)
        for y in range(at.index[1], at.index[1] + count):
            if y == self.bottom:
                memset(pixels, self.fill, 16 * self.width)
            if self.top <= y < self.bottom:
                self.kernels.floats.filter_rows(
                    line, self.operand_at(context, at, 1), self.row_stride, self.row_bytes,
                    &self.rows, y - self.top)
                self.kernels.floats.filter_pixels(
                    pixels + 4 * self.left, line, self.pitch, self.right - self.left, &self.columns)
            look_up_pixels(
                output, first, self.width, 16, self.channels, 4 * self.channel_step, self.tables)
            output += self.width * self.channels
