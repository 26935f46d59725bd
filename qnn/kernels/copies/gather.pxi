# The steps that copy from or to the places that indices name; gather.py lays them out.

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


cdef void add_floats(uint8_t* output, const uint8_t* input, ptrdiff_t size) noexcept nogil:
    cdef float total, term
    cdef uint32_t nan = 0x7fc00000
    cdef ptrdiff_t at
    for at in range(0, size, 4):
        memcpy(&total, output + at, 4)
        memcpy(&term, input + at, 4)
        total += term
        memcpy(output + at, <void*>&total if total == total else <void*>&nan, 4)


cdef class ScatterStep(LoopStep):
    """The reverse of GatherStep: an index picks the run of the output that a point goes to."""

    cdef ptrdiff_t length, stride, run_bytes
    cdef bint adds

    def __init__(self, isa, length, stride, run_bytes, bint adds):
        self.set(&self.length, length)
        self.set(&self.stride, stride)
        self.set(&self.run_bytes, run_bytes)
        self.adds, self.types = adds, "ffq" if adds else "..q"

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef const ptrdiff_t* strides = self.loop.strides[self.loop.rank - 1]
        cdef uint8_t* table = self.operand_at(context, at, 0)
        cdef const uint8_t* updates = self.operand_at(context, at, 1)
        cdef const uint8_t* indices = self.operand_at(context, at, 2)
        cdef uint8_t* target
        cdef ptrdiff_t point
        cdef int64_t index
        for point in range(count):
            memcpy(&index, indices + point * strides[2], sizeof(index))
            if index < 0:
                index += self.length
            if not 0 <= index < self.length:
                self.fail(context)
                return
            target = table + point * strides[0] + index * self.stride
            if self.adds:
                add_floats(target, updates + point * strides[1], self.run_bytes)
            else:
                copy_item(target, updates + point * strides[1], self.run_bytes)
