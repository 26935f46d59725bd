# Float convolution and linear layers, and the product of two activations.

cdef enum:
    LONGEST_PASS = 512  # inputs whose weights stay in cache while every row of a block meets them
    PRODUCT_ROWS = 48

FLOAT_PANEL = QNN_FLOAT_PANEL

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


cdef class FloatConvolutionStep(ConvolutionStep):
    """A long sum takes several passes over a block, each of which continues the one before."""

    cdef const float* bias
    cdef qnn_bounds bounds
    cdef const ptrdiff_t* run_offsets
    cdef ptrdiff_t run_count, run_length

    def set_layer(self, bias, bounds, run_offsets, run_length, block_rows):
        self.bias = <float*>self.keep(bias, np.float32)
        self.bounds.low, self.bounds.high = bounds
        self.table(&self.run_offsets, run_offsets, np.intp)
        self.run_count, self.run_length = len(run_offsets), run_length
        self.types, self.kinds, self.input_size = "ff", 1, 1
        self.need_scratch(4 * block_rows * sizeof(ptrdiff_t))

    cdef void prepare(self, const Context* context, Block* block) noexcept nogil:
        self.list_block(context, block)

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
