# Float depthwise convolution.

cdef enum:
    FINISHED_BYTES = 8192  # of output, which followers then find in L1


cdef class FloatDepthwiseStep(LoopStep):
    """The nest is over (image, output plane, output row, output column); the input moves only
    from image to image."""

    cdef qnn_float_depthwise_args arguments
    cdef qnn_axis planes, rows
    cdef ptrdiff_t piece

    def __init__(self, isa, weights, bias, bounds, channels, axes):
        """`axes` has the fields of a qnn_axis for the planes, the rows and the columns."""
        cdef qnn_axis* fields[3]
        cdef int index
        fields[:] = [&self.planes, &self.rows, &self.arguments.columns]
        for index, (size, taps, stride, dilation, before, pitch) in enumerate(axes):
            fields[index].taps, fields[index].stride = taps, stride
            fields[index].dilation = dilation
            self.set(&fields[index].size, size)
            self.set(&fields[index].before, before)
            self.set(&fields[index].pitch, pitch)
        self.arguments.weights = <uint8_t*>self.keep(weights, np.float32)
        self.arguments.bias = <float*>self.keep(bias, np.float32)
        self.arguments.bounds.low, self.arguments.bounds.high = bounds
        self.arguments.channels, self.arguments.vector_bytes = channels, weights[0].nbytes
        self.piece = round_up(ceil_div(FINISHED_BYTES, 4 * channels), 8)
        self.need_scratch(self.planes.taps * self.rows.taps * sizeof(qnn_kernel_row))
        self.types = "ff"

    cdef ptrdiff_t list_rows(self, qnn_kernel_row* rows, const Position* at) noexcept nogil:
        cdef ptrdiff_t count = 0, plane_tap, row_tap, plane, row
        cdef ptrdiff_t row_bytes = 4 * self.kernels.floats.gemm.lanes * self.arguments.columns.taps
        for plane_tap in range(self.planes.taps):
            plane = position_of(&self.planes, at.index[1], plane_tap)
            for row_tap in range(self.rows.taps):
                row = position_of(&self.rows, at.index[2], row_tap)
                if 0 <= plane < self.planes.size and 0 <= row < self.rows.size:
                    rows[count].input = plane * self.planes.pitch + row * self.rows.pitch
                    rows[count].weights = (plane_tap * self.rows.taps + row_tap) * row_bytes
                    count += 1
        return count

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef qnn_float_depthwise_args arguments = self.arguments
        cdef ptrdiff_t done = 0, pitch = self.loop.strides[3][0]
        arguments.rows, arguments.output_pitch = <qnn_kernel_row*>context.scratch, pitch
        arguments.row_count = self.list_rows(<qnn_kernel_row*>context.scratch, at)
        arguments.input = self.operand_at(context, at, 1)
        while done < count:
            arguments.first = at.index[3] + done
            arguments.pixels = min(self.piece, count - done) if self.follower else count
            arguments.output = self.operand_at(context, at, 0) + done * pitch
            self.kernels.floats.depthwise(&arguments)
            self.finish(context, at.offsets[0] + done * pitch, arguments.pixels * pitch)
            done += arguments.pixels


cdef inline ptrdiff_t position_of(const qnn_axis* axis, ptrdiff_t output,
                                  ptrdiff_t tap) noexcept nogil:
    return output * axis.stride - axis.before + tap * axis.dilation
