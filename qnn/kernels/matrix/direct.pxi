# Direct convolution and linear layers.

MAX_PIXEL_KINDS = MAX_KINDS


cdef class ConvolutionStep(PanelStep):
    """The nest is over output pixels, and the input is already padded."""

    cdef qnn_gemm_args arguments
    cdef const ptrdiff_t* patch_starts
    cdef const uint8_t* pixel_kinds
    cdef const uint32_t* zero_runs
    cdef ptrdiff_t reach, kinds, pixels, input_size, copy_start

    def set_runs(self, run_offsets, run_bytes, patch_starts, patch_offsets, reach):
        """Say what a pixel reads. It spans `reach` bytes."""
        self.table(&self.arguments.run_offsets, run_offsets, np.intp)
        self.arguments.run_count, self.arguments.run_bytes = len(run_offsets), run_bytes
        self.patch_starts = <ptrdiff_t*>self.keep(patch_starts, np.intp)
        self.table(&self.arguments.patch_offsets, patch_offsets, np.intp)
        self.set(&self.reach, reach)
        self.types, self.kinds = ".B", 1
        self.joins_panels = (
            self.tile != NULL and self.tile.joins_panels and not self.patch_starts
            and self.panels[self.panel_count - 1].input_offset == 0)
        self.input_size = 2 if self.tile == &self.kernels.gemm[<int>QNN_WORDS] else 1

    def set_blocks(self, rows, block_bytes):
        """Lay out the scratch of a block that has `rows` pixels and reads `block_bytes`."""
        end = (4 * rows * sizeof(ptrdiff_t) + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
        self.set(&self.copy_start, end)
        if self.input_size == 2:
            end += 2 * block_bytes
        elif self.tile.centre:
            end += block_bytes
        elif self.tile.split:
            row_bytes = self.arguments.run_count * self.arguments.run_bytes
            end += (QNN_SPLIT_ROW_BYTES + QNN_SPLIT_GROWTH * row_bytes) * (rows + 2)
            end += 2 * self.tile.columns * row_bytes
        self.need_scratch(end)

    def split_at(self, centre, weight_offset, limit, run_bytes):
        self.arguments.split = qnn_split(NULL, 0, run_bytes, centre, weight_offset, limit, NULL, 0)

    def skip_zeros(self, kinds, zero_runs, pixels, pixel_kinds):
        """Give each kind's mask of the runs that read only zeros, and each image pixel's kind."""
        self.set(&self.kinds, kinds)
        self.table(&self.zero_runs, zero_runs, np.uint32)
        self.set(&self.pixels, pixels)
        self.table(&self.pixel_kinds, pixel_kinds, np.uint8)

    cdef void list_rows(self, Position at, ptrdiff_t rows, ptrdiff_t* outputs,
                        ptrdiff_t* inputs) noexcept nogil:
        """Write the next pixels' offsets, those of the inputs from the first pixel on."""
        cdef int last = self.loop.rank - 1
        cdef ptrdiff_t output_step = self.loop.strides[last][0]
        cdef ptrdiff_t input_step = self.loop.strides[last][1] * self.input_size
        cdef ptrdiff_t origin = at.offsets[1], count = self.loop.shape[last] - at.index[last]
        cdef ptrdiff_t row = 0, index, output, input
        while row < rows:
            count = min(count, rows - row)
            output, input = at.offsets[0], (at.offsets[1] - origin) * self.input_size
            for index in range(row, row + count):
                outputs[index], inputs[index] = output, input
                output += output_step
                input += input_step
            row += count
            count = advance(&self.loop, &at, count)

    cdef void sort_rows(self, ptrdiff_t first, ptrdiff_t rows, ptrdiff_t* tables,
                        ptrdiff_t* starts) noexcept nogil:
        """Copy the first two tables into the next two by kind, which then begin at `starts`."""
        cdef ptrdiff_t kind, row, pixel, placed = 0, size = self.block_rows
        for kind in range(self.kinds):
            starts[kind], pixel = placed, first % self.pixels
            for row in range(rows):
                if self.pixel_kinds[pixel] == kind:
                    tables[2 * size + placed] = tables[row]
                    tables[3 * size + placed] = tables[size + row]
                    placed += 1
                pixel = pixel + 1 if pixel + 1 < self.pixels else 0

    cdef inline void list_block(self, const Context* context, Block* block) noexcept nogil:
        cdef ptrdiff_t* outputs = <ptrdiff_t*>context.scratch
        self.list_rows(block.at, block.rows, outputs, outputs + self.block_rows)
        block.kind_starts[0], block.kind_starts[self.kinds] = 0, block.rows
        if self.pixel_kinds:
            self.sort_rows(block.first, block.rows, outputs, block.kind_starts)

    cdef void prepare(self, const Context* context, Block* block) noexcept nogil:
        cdef ptrdiff_t* inputs = <ptrdiff_t*>context.scratch + self.block_rows
        cdef const uint8_t* whole = self.operand(context, 1) + block.at.offsets[1]
        cdef uint8_t* copy = context.scratch + self.copy_start
        cdef qnn_gemm_args arguments
        cdef ptrdiff_t index
        self.list_block(context, block)
        if self.input_size == 2:
            self.kernels.widen(copy, whole, NULL, inputs[block.rows - 1] // 2 + self.reach, NULL)
        elif self.tile.centre:
            for index in range(inputs[block.rows - 1] + self.reach):
                copy[index] = whole[index] ^ 128
        elif self.tile.split:
            arguments = self.arguments
            arguments.input, arguments.rows, arguments.split.memory = whole, block.rows, copy
            arguments.input_rows = inputs + 2 * self.block_rows if self.pixel_kinds else inputs
            arguments.columns = self.channels
            self.split_block(context, block, &arguments)

    cdef void split_block(self, const Context* context, const Block* block,
                          qnn_gemm_args* arguments) noexcept nogil:
        self.tile.split(arguments)

    cdef void multiply(self, const Context* context, const Block* block, const Panel* panel,
                       bint is_last) noexcept nogil:
        cdef const ptrdiff_t* tables = <ptrdiff_t*>context.scratch
        cdef ptrdiff_t kind, output_size = result_bytes(self.requantization.result)
        cdef qnn_gemm_args arguments = self.arguments
        if self.input_size == 2 or self.tile.centre:
            arguments.input = (
                context.scratch + self.copy_start + self.input_size * panel.input_offset)
        elif self.tile.split:
            arguments.split.memory = context.scratch + self.copy_start
        else:
            arguments.input = self.operand(context, 1) + block.at.offsets[1] + panel.input_offset
        arguments.output = self.operand(context, 0) + panel.channel * output_size
        arguments.columns, arguments.weights = panel.columns, self.weights + panel.start
        arguments.next_weights = arguments.weights + panel.size
        arguments.next_bytes = 0 if is_last else panel[1].size
        arguments.requantization = from_channel(self.requantization, panel.channel)
        if self.patch_starts:
            arguments.patch_starts = self.patch_starts + panel.first_vector
        if self.pixel_kinds:
            tables += 2 * self.block_rows
        for kind in range(self.kinds):
            arguments.rows = block.kind_starts[kind + 1] - block.kind_starts[kind]
            arguments.zero_runs = self.zero_runs[kind] if self.zero_runs else 0
            arguments.split.first_row = block.kind_starts[kind]
            arguments.output_rows = tables + block.kind_starts[kind]
            arguments.input_rows = arguments.output_rows + self.block_rows
            if arguments.rows:
                self.tile.run(&arguments)
                arguments.next_bytes = 0

    cdef void finish_block(self, const Context* context, const Block* block,
                           Span channels) noexcept nogil:
        self.finish_channels(context, block.at.offsets[0], block.rows, channels)


cdef class RescaleStep(LoopStep):
    """Finish sums that, with their bias, are too large for a tile's int32.

    The nest is over (pixels, channels). The input holds `parts` partial sums of each.
    """

    cdef const int64_t* bias
    cdef const float* multiplier
    cdef qnn_output_range range
    cdef ptrdiff_t parts, part_stride
    cdef bint to_float

    def __init__(self, isa, requantization, parts, part_stride):
        self.bias = <int64_t*>self.keep(requantization.bias, np.int64)
        self.multiplier = <float*>self.keep(requantization.multiplier, np.float32)
        self.to_float = requantization.result == TO_FLOATS
        self.range = output_range(requantization.range)
        self.parts = parts
        self.set(&self.part_stride, part_stride)

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef uint8_t* output = self.operand_at(context, at, 0)
        cdef const int32_t* sums = <int32_t*>self.operand_at(context, at, 1)
        cdef ptrdiff_t first = at.index[1], index, part
        cdef float real, to_even = 12582912  # 1.5 * 2^23: adding it rounds to an integer
        cdef int64_t total
        for index in range(count):
            total = self.bias[first + index]
            for part in range(self.parts):
                total += sums[part * (self.part_stride // 4) + index]
            real = <float>total * self.multiplier[first + index]
            if self.to_float:
                memcpy(output + 4 * index, &real, 4)
            else:
                real = (min(max(real, <float>-256), <float>256) + to_even) - to_even
                output[index] = min(
                    max(<int>real + self.range.zero_point, <int>self.range.low),
                    <int>self.range.high)
