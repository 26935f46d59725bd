# The step that normalizes and quantizes raw pixels.

cdef class ChannelLookupStep(LoopStep):
    """Map each channel through its own table. The nest is over pixels, which the output packs."""

    cdef const uint8_t* tables
    cdef ptrdiff_t channels, channel_stride

    def __init__(self, isa, tables, channel_stride):
        self.tables = <uint8_t*>self.keep(tables, np.uint8)
        self.types, self.channels = "BB", len(tables)
        self.set(&self.channel_stride, channel_stride)

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef uint8_t* output = self.operand_at(context, at, 0)
        cdef const uint8_t* input = self.operand_at(context, at, 1)
        cdef ptrdiff_t stride = self.loop.strides[self.loop.rank - 1][1]
        if self.channels == 3:  # a constant count unrolls
            look_up_pixels(output, input, count, stride, 3, self.channel_stride, self.tables)
        else:
            look_up_pixels(
                output, input, count, stride, self.channels, self.channel_stride, self.tables)


cdef inline void look_up_pixels(uint8_t* output, const uint8_t* input, ptrdiff_t count,
                                ptrdiff_t stride, ptrdiff_t channels, ptrdiff_t channel_stride,
                                const uint8_t* tables) noexcept nogil:
    cdef ptrdiff_t _, channel
    for _ in range(count):
        for channel in range(channels):
            output[channel] = tables[256 * channel + input[channel * channel_stride]]
        output += channels
        input += stride
