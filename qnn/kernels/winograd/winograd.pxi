# Winograd F(4x4, 3x3): transform a block of tiles, multiply at each of 36 points, transform back.

cdef int32_t NO_BIAS[64]  # for the widest panel


cdef class WinogradStep(PanelStep):
    """The nest is over (image, tile row, tile column); padding is read from a pixel of its own.

    Scratch holds two tables of row offsets, the transformed inputs as [point][tile][channel],
    and one panel's sums as [tile][point][column].
    """

    cdef const uint8_t* padding
    cdef const int32_t* pair_products
    cdef ptrdiff_t paired_bytes
    cdef ptrdiff_t pixels[36]
    cdef ptrdiff_t height, width, top, left, output_height, output_width, depth
    cdef ptrdiff_t table_bytes, tile_bytes, point_bytes, sum_bytes

    def set_image(self, input_shape, pixel_strides, corner, output_size, padding):
        """`input_shape` counts the channels that the tile multiplies; `padding` holds as many."""
        height, width, self.depth = input_shape
        top, left = corner
        self.set(&self.height, height)
        self.set(&self.width, width)
        self.set(&self.top, top)
        self.set(&self.left, left)
        self.set(&self.output_height, output_size[0])
        self.set(&self.output_width, output_size[1])
        self.types, self.padding = ".B", <uint8_t*>self.keep(padding, np.uint8)
        for point in range(36):
            self.set(&self.pixels[point],
                     (point // 6 - top) * pixel_strides[0] + (point % 6 - left) * pixel_strides[1])

    def set_blocks(self, tiles, tile_bytes, sum_bytes):
        """At each point, a tile has `tile_bytes` of inputs and `sum_bytes` of a panel's sums."""
        self.tile_bytes, self.sum_bytes = tile_bytes, sum_bytes
        tables = (2 * tiles * sizeof(ptrdiff_t) + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
        # An odd number of cache lines keeps the 36 points in different cache sets.
        point = (tiles * tile_bytes + CACHE_LINE - 1) // (2 * CACHE_LINE) * (2 * CACHE_LINE)
        point += CACHE_LINE
        self.set(&self.table_bytes, tables)
        self.set(&self.point_bytes, point)
        self.need_scratch(tables + 36 * point + tiles * (36 * self.sum_bytes + CACHE_LINE))

    def pair(self, words, products):
        """`products` is the bias that pairing asks for, as [panel][point][column]."""
        self.paired_bytes, self.pair_products = 2 * words, <int32_t*>self.keep(products, np.int32)

    cdef inline const ptrdiff_t* pixels_at(self, const Position* at, const uint8_t* input,
                                           ptrdiff_t* border) noexcept nogil:
        """Return where a tile's pixels lie from `input` on. A tile with padding uses `border`."""
        cdef ptrdiff_t top = 4 * at.index[1] - self.top, left = 4 * at.index[2] - self.left, y, x
        if top >= 0 and left >= 0 and top + 6 <= self.height and left + 6 <= self.width:
            return self.pixels
        for y in range(6):
            for x in range(6):
                if 0 <= top + y < self.height and 0 <= left + x < self.width:
                    border[6 * y + x] = self.pixels[6 * y + x]
                else:
                    border[6 * y + x] = <uintptr_t>self.padding - <uintptr_t>input
        return border

    cdef void transform_input(self, uint8_t* transformed, const uint8_t* input,
                              const ptrdiff_t* pixels) noexcept nogil:
        self.kernels.winograd_input(transformed, self.point_bytes, input, pixels, self.depth)

    cdef void prepare(self, const Context* context, Block* block) noexcept nogil:
        cdef ptrdiff_t* offsets = <ptrdiff_t*>context.scratch
        cdef Position at = block.at
        cdef ptrdiff_t border[36]
        cdef const uint8_t* input
        cdef ptrdiff_t index
        for index in range(block.rows):
            offsets[index] = index * self.tile_bytes
            offsets[self.block_rows + index] = index * (36 * self.sum_bytes + CACHE_LINE)
            input = self.operand(context, 1) + at.offsets[1]
            self.transform_input(context.scratch + self.table_bytes + offsets[index], input,
                                 self.pixels_at(&at, input, border))
            advance(&self.loop, &at, 1)

    cdef inline uint8_t* sums(self, const Context* context) noexcept nogil:
        return context.scratch + self.table_bytes + 36 * self.point_bytes

    cdef void multiply(self, const Context* context, const Block* block, const Panel* panel,
                       bint is_last) noexcept nogil:
        cdef ptrdiff_t point, start = 0
        cdef qnn_gemm_args arguments
        memset(&arguments, 0, sizeof(arguments))
        arguments.input_rows = <ptrdiff_t*>context.scratch
        arguments.output_rows = arguments.input_rows + self.block_rows
        arguments.rows, arguments.columns = block.rows, round_up(panel.columns, self.tile.lanes)
        arguments.run_offsets, arguments.run_count, arguments.run_bytes = &start, 1, 2 * self.depth
        arguments.next_weights, arguments.next_bytes = self.weights + panel.start, panel.size // 36
        arguments.paired_bytes = self.paired_bytes
        arguments.requantization.result, arguments.requantization.bias = QNN_TO_SUMS, NO_BIAS
        for point in range(36):
            if self.paired_bytes:
                arguments.requantization.bias = (
                    self.pair_products + 36 * panel.channel + point * arguments.columns)
            arguments.input = context.scratch + self.table_bytes + point * self.point_bytes
            arguments.output = self.sums(context) + point * self.sum_bytes
            arguments.weights = arguments.next_weights
            arguments.next_weights += arguments.next_bytes
            self.tile.run(&arguments)
        self.transform_outputs(context, block, panel)

    cdef inline qnn_window window_at(self, const Position* at, ptrdiff_t channels) noexcept nogil:
        return qnn_window(
            min(4, self.output_height - 4 * at.index[1]),
            min(4, self.output_width - 4 * at.index[2]),
            channels, self.loop.strides[1][0] // 4, self.loop.strides[2][0] // 4)

    cdef void transform_output(self, const Context* context, const Position* at,
                               const Panel* panel, const uint8_t* sums) noexcept nogil:
        cdef qnn_requantization requantization = from_channel(self.requantization, panel.channel)
        cdef qnn_window window = self.window_at(at, panel.columns)
        cdef ptrdiff_t start = at.offsets[0] + panel.channel * result_bytes(requantization.result)
        self.kernels.winograd_output(
            self.operand(context, 0) + start, &window, sums, self.sum_bytes, &requantization)

    cdef void transform_outputs(self, const Context* context, const Block* block,
                                const Panel* panel) noexcept nogil:
        cdef const ptrdiff_t* sum_rows = <ptrdiff_t*>context.scratch + self.block_rows
        cdef Position at = block.at
        cdef ptrdiff_t tile
        for tile in range(block.rows):
            self.transform_output(context, &at, panel, self.sums(context) + sum_rows[tile])
            advance(&self.loop, &at, 1)

    cdef void finish_block(self, const Context* context, const Block* block,
                           Span channels) noexcept nogil:
        cdef qnn_window window
        cdef Position at = block.at
        cdef ptrdiff_t tiles, y, pixels, remaining = block.rows
        while remaining:
            tiles = min(remaining, self.loop.shape[2] - at.index[2])
            window = self.window_at(&at, self.channels)
            pixels = min(4 * tiles, self.output_width - 4 * at.index[2])
            for y in range(window.rows):
                self.finish_channels(
                    context, at.offsets[0] + y * window.row_stride, pixels, channels)
            advance(&self.loop, &at, tiles)
            remaining -= tiles
