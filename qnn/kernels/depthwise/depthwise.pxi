# Depthwise convolution: bands of rows, each row one flat run of bytes whatever the channel count.

from functools import reduce

cdef extern from * nogil:
    void prefetch "__builtin_prefetch"(const void*, int, int)


cdef class DepthwiseStep(LoopStep):
    """The nest is over (image, output plane, output row).

    Output row i reads the input from row i * stride - before on, at every `dilation`th row.
    """

    cdef const qnn_depthwise_kernel* tile
    cdef qnn_depthwise_args arguments
    cdef const uint8_t* flipped_weights
    cdef ptrdiff_t input_rows, pitch, output_pitch, before, dilation, band_rows

    def __init__(self, isa, packed, requantization, taps, length, input_period, padding):
        self.tile = &self.kernels.depthwise[<int>packed.element]
        self.arguments.weights = <uint8_t*>self.keep(packed.data, np.uint8)
        self.flipped_weights = <uint8_t*>self.keep(packed.flipped_data, np.uint8)
        self.arguments.requantization = self.keep_requantization(requantization)
        self.table(&self.arguments.taps, taps, np.intp)
        self.arguments.tap_count = packed.tap_count
        self.arguments.groups = len(taps) // self.tile.depth
        self.set(&self.arguments.inner_begin, reduce(most, [tap[1] for tap in taps]))
        self.set(&self.arguments.inner_end, reduce(least, [tap[2] for tap in taps]))
        self.arguments.height, self.arguments.stride = packed.height, packed.stride
        self.set(&self.arguments.length, length)
        self.arguments.period, self.arguments.input_period = packed.period, input_period
        self.types, self.arguments.padding = ".B", padding

    def set_rows(self, input_rows, pitch, output_pitch, before, dilation, band_rows):
        self.set(&self.input_rows, input_rows)
        self.set(&self.pitch, pitch)
        self.set(&self.output_pitch, output_pitch)
        self.set(&self.before, before)
        self.set(&self.arguments.input_pitch, pitch * dilation)
        self.set(&self.arguments.output_pitch, output_pitch * dilation)
        self.dilation, self.band_rows = dilation, band_rows

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef ptrdiff_t done = 0, rows, row, length = self.output_pitch
        while done < count:
            rows = count - done if count - done < 2 * self.band_rows else self.band_rows
            for row in range(done, done + min(self.dilation, rows)):
                self.run_rows(context, at, row, done + rows)
            self.finish(context, at.offsets[0] + done * length, rows * length)
            done += rows

    cdef inline void run_rows(self, const Context* context, const Position* at, ptrdiff_t begin,
                              ptrdiff_t end) noexcept nogil:
        """Rows that lie `dilation` apart form an undilated convolution of their own."""
        cdef qnn_depthwise_args arguments = self.arguments
        cdef ptrdiff_t first = (at.index[2] + begin) * arguments.stride - self.before, residue = 0
        arguments.rows, arguments.first_row = end - begin, first
        arguments.input_rows = self.input_rows
        if self.dilation > 1:
            residue = (first % self.dilation + self.dilation) % self.dilation
            arguments.rows = ceil_div(end - begin, self.dilation)
            arguments.first_row = (first - residue) // self.dilation
            arguments.input_rows = ceil_div(self.input_rows - residue, self.dilation)
        arguments.input = self.operand_at(context, at, 1) + residue * self.pitch
        arguments.output = self.operand_at(context, at, 0) + begin * self.output_pitch
        if context.thread == 0 and context.team > 1 and self.flipped_weights:
            self.turn_upwards(&arguments)
        if context.team > 1 and arguments.height > 1:
            self.fetch_first_rows(&arguments)
        self.tile.run(&arguments)

    cdef inline void fetch_first_rows(self, const qnn_depthwise_args* arguments) noexcept nogil:
        """Another core may have written them, and the tile would wait for one line at a time."""
        cdef ptrdiff_t first = arguments.first_row, row, line
        for row in range(max(first, 0), min(first + arguments.height - 1, arguments.input_rows)):
            for line in range(self.pitch // CACHE_LINE):
                prefetch(arguments.input + row * arguments.input_pitch + line * CACHE_LINE, 0, 2)

    cdef inline void turn_upwards(self, qnn_depthwise_args* arguments) noexcept nogil:
        """Describe the same rows from the last to the first.

        The CPU prefetches along a stride for many rows beyond the last, and so takes from another
        core the rows that it is working on. Above the first thread's rows there are none.
        """
        cdef ptrdiff_t span = (arguments.rows - 1) * arguments.stride + arguments.height
        arguments.first_row = arguments.input_rows - arguments.first_row - span
        arguments.input += (arguments.input_rows - 1) * arguments.input_pitch
        arguments.output += (arguments.rows - 1) * arguments.output_pitch
        arguments.input_pitch *= -1
        arguments.output_pitch *= -1
        arguments.weights = self.flipped_weights
