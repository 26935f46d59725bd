# Winograd F(4x4, 3x3) on floats.

cdef class FloatWinogradStep(WinogradStep):
    cdef qnn_winograd_finish ending

    def set_layer(self, cnp.ndarray weights, bias, bounds):
        """`weights` are the layer's own, (out, 3, 3, in), in any layout."""
        self.kept.append(weights)
        self.ending.weights, self.ending.depth = <uint8_t*>cnp.PyArray_DATA(weights), self.depth
        self.ending.weight_strides = (<object>weights).strides
        self.ending.bias = <float*>self.keep(bias, np.float32)
        self.ending.bounds.low, self.ending.bounds.high = bounds
        self.types = "ff"

    cdef void transform_input(self, uint8_t* transformed, const uint8_t* input,
                              const ptrdiff_t* pixels) noexcept nogil:
        self.kernels.floats.winograd_input(transformed, self.point_bytes, input, pixels, self.depth)

    cdef void multiply(self, const Context* context, const Block* block, const Panel* panel,
                       bint is_last) noexcept nogil:
        cdef const ptrdiff_t* tables = <ptrdiff_t*>context.scratch
        cdef qnn_float_gemm_args arguments = plain_rows(
            tables, tables + self.block_rows, block.rows, self.depth)
        cdef ptrdiff_t point
        arguments.columns = round_up(panel.columns, self.kernels.floats.gemm.lanes)
        arguments.bias, arguments.prefetches = no_bias, True
        for point in range(36):
            arguments.input = context.scratch + self.table_bytes + point * self.point_bytes
            arguments.output = self.sums(context) + point * self.sum_bytes
            arguments.weights = self.weights + panel.start + point * (panel.size // 36)
            self.kernels.floats.gemm.run(&arguments)
        self.transform_outputs(context, block, panel)

    cdef void transform_output(self, const Context* context, const Position* at,
                               const Panel* panel, const uint8_t* sums) noexcept nogil:
        cdef qnn_window window = self.window_at(at, panel.columns)
        cdef qnn_winograd_finish ending = self.ending
        cdef ptrdiff_t border[36]
        ending.input = self.operand(context, 1) + at.offsets[1]
        ending.pixels = self.pixels_at(at, ending.input, border)
        ending.bias += panel.channel
        ending.weights += panel.channel * ending.weight_strides[0]
        self.kernels.floats.winograd_output(
            self.operand(context, 0) + at.offsets[0] + 4 * panel.channel, &window, sums,
            self.sum_bytes, &ending)
