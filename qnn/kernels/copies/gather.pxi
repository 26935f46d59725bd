# The step that copies what indices name; gather.py lays it out.

cdef inline void copy_item(uint8_t* output, const uint8_t* input, ptrdiff_t size) noexcept nogil:
    if size == 4:  # a constant size makes the copy one move
        memcpy(output, input, 4)
    elif size == 8:
        memcpy(output, input, 8)
    elif size == 1:
        output[0] = input[0]
    else:
        memcpy(output, input, size)


cdef class GatherStep(LoopStep):
    """At each point of the nest, an int64 of operand 2 picks one of `length` runs of operand 1."""

    cdef ptrdiff_t length, stride, run_bytes

    def __init__(self, isa, length, stride, run_bytes):
        self.set(&self.length, length)
        self.set(&self.stride, stride)
        self.set(&self.run_bytes, run_bytes)
        self.types = "..q"

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef const ptrdiff_t* strides = self.loop.strides[self.loop.rank - 1]
        cdef uint8_t* output = self.operand_at(context, at, 0)
        cdef const uint8_t* table = self.operand_at(context, at, 1)
        cdef const uint8_t* indices = self.operand_at(context, at, 2)
        cdef ptrdiff_t point, written = 0, finished = 0, size = self.run_bytes
        cdef int64_t index
        for point in range(count):
            memcpy(&index, indices + point * strides[2], sizeof(index))
            if index < 0:
                index += self.length
            if 0 <= index < self.length:
                copy_item(output + written, table + point * strides[1] + index * self.stride, size)
            else:
                memset(output + written, 0, size)
                self.fail(context)
            written += size
            if written - finished >= TILE_BYTES or point == count - 1:
                self.finish(context, at.offsets[0] + finished, written - finished)
                finished = written
