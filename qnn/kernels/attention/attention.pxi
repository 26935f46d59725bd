# Attention, head by head and in strips of queries. No more scores exist than those of one strip.

# The operands. A mask that the node leaves out is empty.
cdef enum:
    ATTENDED, QUERIES, KEYS, VALUES, KEY_MASK, PAIR_MASK


cdef class AttentionStep(LoopStep):
    """The nest ends in the queries. The last axis of every operand is contiguous."""

    cdef qnn_attention_args strip
    cdef ptrdiff_t key_stride, value_stride
    cdef double scale
    cdef bint has_key_mask

    def __init__(self, isa, key, value, scale, is_causal, has_key_mask, has_pair_mask):
        """`key` and `value` are views that end in (keys, size)."""
        count, sizes = key.shape[key.ndim - 2], [x.shape[x.ndim - 1] for x in (key, value)]
        self.set(&self.strip.key_count, count)
        self.set(&self.strip.keys.size, sizes[0])
        self.set(&self.strip.values.size, sizes[1])
        self.set(&self.key_stride, key.strides[key.ndim - 2])
        self.set(&self.value_stride, value.strides[value.ndim - 2])
        self.set_real(&self.scale, scale)
        self.strip.is_causal, self.strip.has_pair_mask = is_causal, has_pair_mask
        self.has_key_mask, self.types = has_key_mask, "ffffff"
        features = sizes[0] + sizes[1]
        self.need_scratch(4 * self.kernels.attention.width * (count + features)
                          + count * (4 * features + 2 * CACHE_LINE))

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef const qnn_attention_kernel* kernel = &self.kernels.attention
        cdef const ptrdiff_t* strides = self.loop.strides[self.loop.rank - 1]
        cdef qnn_attention_args strip = self.strip
        cdef ptrdiff_t done = 0, row = 4 * kernel.width
        # Packed, a head's rows are near each other. In a wide tensor they would share cache sets.
        strip.keys.pitch = round_up(strip.keys.size, CACHE_LINE // 4)
        strip.values.pitch = round_up(strip.values.size, CACHE_LINE // 4)
        strip.keys.rows = <float*>context.scratch
        strip.values.rows = strip.keys.rows + strip.key_count * strip.keys.pitch
        strip.queries = strip.values.rows + strip.key_count * strip.values.pitch
        strip.result = <float*>strip.queries + strip.keys.size * kernel.width
        strip.scores = strip.result + strip.values.size * kernel.width
        kernel.pack(&strip.keys, self.operand_at(context, at, KEYS), self.key_stride,
                    strip.key_count, self.scale)
        kernel.pack(&strip.values, self.operand_at(context, at, VALUES), self.value_stride,
                    strip.key_count, 1)
        if self.has_key_mask:
            strip.key_mask = self.operand_at(context, at, KEY_MASK)
        while done < count:
            strip.first_query = at.index[self.loop.rank - 1] + done
            strip.query_count = min(count - done, kernel.width)
            if strip.query_count < kernel.width:
                memset(<void*>strip.queries, 0, strip.keys.size * row)
            self.kernels.transpose_words(
                <uint8_t*>strip.queries, row,
                self.operand_at(context, at, QUERIES) + done * strides[<int>QUERIES],
                strides[<int>QUERIES], strip.query_count, strip.keys.size)
            if strip.has_pair_mask:
                self.kernels.transpose_words(
                    <uint8_t*>strip.scores, row,
                    self.operand_at(context, at, PAIR_MASK) + done * strides[<int>PAIR_MASK],
                    strides[<int>PAIR_MASK], strip.query_count, strip.key_count)
            kernel.attend(&strip)
            self.kernels.transpose_words(
                self.operand_at(context, at, ATTENDED) + done * strides[<int>ATTENDED],
                strides[<int>ATTENDED], <uint8_t*>strip.result, row, strip.values.size,
                strip.query_count)
            done += strip.query_count
