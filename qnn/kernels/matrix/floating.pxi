# Float convolution and linear layers, and the product of two activations.

cdef enum:
    LONGEST_PASS = 1024  # inputs whose weights stay in cache while every row of a block meets them
    PRODUCT_ROWS = 48

FLOAT_PANEL, LONGEST_FLOAT_PASS = QNN_FLOAT_PANEL, LONGEST_PASS

cdef float[QNN_FLOAT_PANEL] no_bias
cdef ptrdiff_t no_offset = 0


cdef inline qnn_float_gemm_args plain_rows(
        const ptrdiff_t* input_rows, const ptrdiff_t* output_rows, ptrdiff_t rows,
        ptrdiff_t depth) noexcept nogil:
    """Begin the arguments for rows that are one run of `depth` inputs."""
    cdef qnn_float_gemm_args arguments
    memset(&arguments, 0, sizeof(arguments))
    arguments.input_rows, arguments.output_rows, arguments.rows = input_rows, output_rows, rows
    arguments.run_offsets, arguments.run_count = &no_offset, 1
    arguments.run_length = arguments.depth = depth
    return arguments


cdef inline void add_stream(qnn_streams* streams, const uint8_t* start,
                            ptrdiff_t size) noexcept nogil:
    if streams.count < QNN_MOST_STREAMS and size > 0:
        streams.next[streams.count] = <uintptr_t>start
        streams.end[streams.count] = <uintptr_t>start + size
        streams.count += 1


cdef class FloatConvolutionStep(ConvolutionStep):
    """A long sum takes several passes over a block, each of which continues the one before."""

    cdef const float* bias
    cdef const float* slopes
    cdef qnn_bounds bounds
    cdef const ptrdiff_t* run_offsets
    cdef ptrdiff_t run_count, run_length, addend_stride, addend_columns, streams_ahead

    def set_layer(self, bias, bounds, slopes, run_offsets, run_length, rows):
        """Scratch holds the tables of a block's `rows`, and then its streams."""
        self.bias = <float*>self.keep(bias, np.float32)
        self.slopes = <float*>self.keep(slopes, np.float32)
        self.bounds.low, self.bounds.high = bounds
        self.table(&self.run_offsets, run_offsets, np.intp)
        self.run_count, self.run_length = len(run_offsets), run_length
        self.types, self.kinds, self.input_size = "fff", 1, 1
        self.need_scratch(4 * rows * sizeof(ptrdiff_t) + sizeof(qnn_streams))

    def stream_ahead(self, unless_zero):
        """Prefetch activations in place of weights. The sums must take one pass."""
        self.set(&self.streams_ahead, unless_zero)

    def add_rows(self, stride, columns):
        """Add a second input, which has a row for each pixel. Pixels must not be sorted by kind."""
        self.set(&self.addend_stride, stride)
        self.set(&self.addend_columns, columns)

    cdef inline qnn_streams* streams(self, const Context* context) noexcept nogil:
        return <qnn_streams*>(<ptrdiff_t*>context.scratch + 4 * self.block_rows)

    cdef void prepare(self, const Context* context, Block* block) noexcept nogil:
        self.list_block(context, block)
        if self.streams_ahead:
            self.list_streams(context, block)

    cdef void list_streams(self, const Context* context, const Block* block) noexcept nogil:
        """List what the followers of this block touch, and then what the next block does."""
        cdef qnn_streams* streams = self.streams(context)
        cdef const ptrdiff_t* inputs = <ptrdiff_t*>context.scratch + self.block_rows
        cdef ptrdiff_t first = block.at.offsets[0] // 4, count = block.rows * self.channels, size
        cdef const uint8_t* output = self.operand(context, 0)
        cdef const uint8_t* operand
        cdef const Route* route
        cdef void* link = self.follower
        cdef int index
        streams.count = streams.current = streams.pace = 0
        streams.columns = self.channels
        while link:
            for index in range((<RowStep>link).operand_count):
                route = &(<RowStep>link).routes[index]
                if route.tile < 0 and not (route.rank or route.period):
                    operand, size = (<RowStep>link).operand(context, index), route.itemsize
                    if operand != output:
                        add_stream(streams, operand + first * size, count * size)
            link = (<RowStep>link).follower
        if block.first + block.rows < self.rows:
            size = inputs[block.rows - 1] + self.loop.strides[self.loop.rank - 1][1]
            add_stream(streams, self.operand(context, 1) + block.at.offsets[1] + size
                       + self.run_offsets[self.run_count - 1], size)
            add_stream(streams, output + 4 * (first + count), 4 * count)
            if self.addend_columns:
                size = block.rows * self.addend_stride
                add_stream(streams, self.addend(context, block) + size, size)

    cdef inline const uint8_t* addend(self, const Context* context,
                                      const Block* block) noexcept nogil:
        return self.operand(context, 2) + block.first * self.addend_stride

    cdef void multiply(self, const Context* context, const Block* block, const Panel* panel,
                       bint is_last) noexcept nogil:
        cdef const uint8_t* input = (
            self.operand(context, 1) + block.at.offsets[1] + panel.input_offset)
        cdef ptrdiff_t depth = self.run_count * self.run_length
        cdef ptrdiff_t runs = self.run_count, length = self.run_length, run = 0, start = 0
        cdef qnn_float_gemm_args arguments = plain_rows(NULL, NULL, 0, depth)
        if depth > LONGEST_PASS and block.rows > self.kernels.floats.gemm.rows:
            runs = max(1, LONGEST_PASS // length)
            length = ceil_div(length, ceil_div(length, LONGEST_PASS))
        arguments.output = self.operand(context, 0) + 4 * panel.channel
        arguments.columns, arguments.weights = panel.columns, self.weights + panel.start
        arguments.bias = self.bias + panel.channel
        if self.slopes:
            arguments.slopes = self.slopes + panel.channel
        if self.addend_columns:  # a panel beyond its columns reads, and ignores, the first ones
            arguments.addend = self.addend(context, block)
            arguments.addend_stride = self.addend_stride
            if panel.channel < self.addend_columns:
                arguments.addend += 4 * panel.channel
                arguments.addend_columns = self.addend_columns - panel.channel
        if self.streams_ahead:
            arguments.streams = self.streams(context)
        while run < self.run_count:
            arguments.input, arguments.run_offsets = input + 4 * start, self.run_offsets + run
            arguments.run_count = min(runs, self.run_count - run)
            arguments.run_length = min(length, self.run_length - start)
            if arguments.first_input + arguments.run_count * arguments.run_length == depth:
                arguments.bounds = &self.bounds
            self.multiply_kinds(context, block, &arguments, run)
            arguments.first_input += arguments.run_count * arguments.run_length
            arguments.bias = NULL
            start += length
            if start >= self.run_length:
                run, start = run + runs, 0

    cdef inline void multiply_kinds(self, const Context* context, const Block* block,
                                    qnn_float_gemm_args* arguments, ptrdiff_t run) noexcept nogil:
        cdef const ptrdiff_t* tables = <ptrdiff_t*>context.scratch
        cdef ptrdiff_t kind
        if self.pixel_kinds:
            tables += 2 * self.block_rows
        arguments.prefetches = True
        for kind in range(self.kinds):
            arguments.rows = block.kind_starts[kind + 1] - block.kind_starts[kind]
            arguments.zero_runs = self.zero_runs[kind] >> run if self.zero_runs else 0
            arguments.output_rows = tables + block.kind_starts[kind]
            arguments.input_rows = arguments.output_rows + self.block_rows
            if arguments.rows:
                self.kernels.floats.gemm.run(arguments)
                arguments.prefetches = False


cdef class FloatProductStep(LoopStep):
    """The nest is over (matrix..., panel of columns, row). Both inputs have contiguous rows."""

    cdef ptrdiff_t depth, columns, weight_stride
    cdef qnn_bounds bounds

    def __init__(self, isa, depth, columns, weight_stride):
        self.set(&self.depth, depth)
        self.set(&self.columns, columns)
        self.set(&self.weight_stride, weight_stride)
        self.need_scratch(4 * depth * QNN_FLOAT_PANEL)
        self.bounds.low, self.bounds.high = -np.inf, np.inf
        self.types = "fff"

    cdef void pack(self, uint8_t* packed, const uint8_t* weights, ptrdiff_t columns) noexcept nogil:
        cdef const qnn_float_gemm_kernel* tile = &self.kernels.floats.gemm
        cdef ptrdiff_t first = 0, count, width
        while first < columns:
            count = min(tile.columns, columns - first)
            width = round_up(count, tile.lanes)
            if count < width:  # leftovers could be subnormals, which are slow
                memset(packed, 0, 4 * width * self.depth)
            self.kernels.copy_runs(
                packed, 4 * width, weights + 4 * first, self.weight_stride, self.depth, 4 * count)
            packed += 4 * width * self.depth
            first += count

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef const qnn_float_gemm_kernel* tile = &self.kernels.floats.gemm
        cdef const ptrdiff_t* strides = self.loop.strides[self.loop.rank - 1]
        cdef ptrdiff_t input_rows[PRODUCT_ROWS]
        cdef ptrdiff_t output_rows[PRODUCT_ROWS]
        cdef ptrdiff_t row, first = at.index[self.loop.rank - 2] * QNN_FLOAT_PANEL
        cdef qnn_float_gemm_args arguments = plain_rows(input_rows, output_rows, 0, self.depth)
        arguments.columns = min(self.columns - first, <ptrdiff_t>QNN_FLOAT_PANEL)
        arguments.bias, arguments.bounds = no_bias, &self.bounds
        arguments.weights = self.operand_at(context, at, 2)
        if count > tile.rows or arguments.columns % tile.lanes or not self.weight_stride:
            self.pack(context.scratch, arguments.weights, arguments.columns)
            arguments.weights = context.scratch
        else:
            arguments.weight_stride = self.weight_stride
        for row in range(min(count, <ptrdiff_t>PRODUCT_ROWS)):
            output_rows[row], input_rows[row] = row * strides[0], row * strides[1]
        row = 0
        while row < count:
            arguments.rows = min(count - row, <ptrdiff_t>PRODUCT_ROWS)
            arguments.output = self.operand_at(context, at, 0) + row * strides[0]
            arguments.input = self.operand_at(context, at, 1) + row * strides[1]
            tile.run(&arguments)
            self.finish_pixels(
                context, at.offsets[0] + row * strides[0] - 4 * first, arguments.rows,
                4 * self.columns, Span(4 * first, 4 * (first + arguments.columns)))
            row += arguments.rows
