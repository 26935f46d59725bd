# A convolution or a linear layer whose input brings its zero points and scales with it.

UNSCALED, SCALED_IN_TURN, SCALED_AT_ONCE = QNN_UNSCALED, QNN_SCALED_IN_TURN, QNN_SCALED_AT_ONCE

cdef enum:
    SCALED_TOGETHER = 8192  # bytes, which the followers then find in L1


cdef class DynamicStep(ConvolutionStep):
    """The tiles leave sums in the dense output, and each block is scaled while it is in cache.

    The input is followed by its zero points and, unless the sums stay unscaled, by its scales.
    """

    cdef qnn_scaling_args scaling

    def set_scaling(self, scaling, range_step, weight_sums, weight_scales, bias):
        self.scaling.scaling, self.scaling.range_step = scaling, range_step
        self.scaling.pitch, self.scaling.centre = 4 * self.channels, self.tile.centre
        self.scaling.weight_sums = <int32_t*>self.keep(weight_sums, np.int32)
        self.scaling.weight_scales = <float*>self.keep(weight_scales, np.float32)
        self.scaling.bias = <float*>self.keep(bias, np.float32)

    cdef void split_block(self, const Context* context, const Block* block,
                          qnn_gemm_args* arguments) noexcept nogil:
        arguments.split.centre_step = self.scaling.range_step
        arguments.split.centres = self.operand(context, 2) + block.first * self.scaling.range_step
        self.tile.split(arguments)

    cdef void finish_block(self, const Context* context, const Block* block,
                           Span channels) noexcept nogil:
        cdef qnn_scaling_args some = self.scaling
        cdef ptrdiff_t row = block.first, end = block.first + block.rows
        some.columns = channels.end - channels.begin
        some.weight_sums += channels.begin
        some.weight_scales += channels.begin
        some.bias += channels.begin
        if self.tile.split:
            some.weight_sums = NULL
        some.rows = ceil_div(SCALED_TOGETHER, 4 * some.columns)
        while row < end:
            some.rows = min(some.rows, end - row)
            some.sums = self.operand(context, 0) + row * some.pitch + 4 * channels.begin
            some.zero_points = self.operand(context, 2) + row * some.range_step
            if some.scaling != QNN_UNSCALED:
                some.input_scales = self.operand(context, 3) + 4 * row * some.range_step
            self.kernels.scale_sums(&some)
            self.finish_channels(context, row * some.pitch, some.rows, channels)
            row += some.rows
