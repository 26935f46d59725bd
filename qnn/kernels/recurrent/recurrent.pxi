# The loop over time of a recurrent layer. A step before it has multiplied all the inputs.

cdef enum:
    SEQUENCES_AT_ONCE = 24

# The operands. Only an LSTM's cell is not empty. Any input that the node leaves out is.
cdef enum:
    HISTORY, HIDDEN, CELL, PROJECTED, FIRST_HIDDEN, FIRST_CELL, LENGTHS


cdef class RecurrentStep(LoopStep):
    """The nest is over (direction, sequence), and walks all operands but the lengths.

    Scratch has a row for each sequence: the sums of its gates, and two spare runs of units.
    """

    cdef qnn_cell cell
    cdef const uint8_t* weights
    cdef ptrdiff_t direction_bytes, gates, steps, history_stride, projected_stride, row_bytes
    cdef int backward_direction
    cdef bint has_hidden, has_cell, has_lengths

    def __init__(self, isa, weights, gates, units, cell, backward_direction):
        """`weights` has a row of packed bytes for each direction."""
        self.weights, self.direction_bytes = <uint8_t*>self.keep(weights, np.uint8), weights[0].size
        self.cell.clip, self.cell.cell_clip, self.cell.slope, self.cell.middle = cell[:4]
        self.cell.rectifies = cell.rectifies
        self.cell.units, self.gates, self.backward_direction = units, gates, backward_direction
        self.row_bytes = round_up(4 * (gates + 2) * units, CACHE_LINE)
        self.need_scratch(SEQUENCES_AT_ONCE * self.row_bytes)
        self.types = "ffffffi"
        self.complaint = "a sequence's length is negative or beyond the input"

    def set_time(self, steps, history_stride, projected_stride, given):
        """`given` says which of the first hidden state, the first cell and the lengths exist."""
        self.set(&self.steps, steps)
        self.set(&self.history_stride, history_stride)
        self.set(&self.projected_stride, projected_stride)
        self.has_hidden, self.has_cell, self.has_lengths = given

    cdef inline float* row(self, const Context* context, const Position* at, int operand,
                           ptrdiff_t sequence) noexcept nogil:
        return <float*>(
            self.operand_at(context, at, operand) + sequence * self.loop.strides[1][operand])

    cdef void start(self, const Context* context, const Position* at, int state, int first,
                    bint is_given, ptrdiff_t count) noexcept nogil:
        cdef ptrdiff_t sequence
        for sequence in range(count):
            if is_given:
                memcpy(self.row(context, at, state, sequence),
                       self.row(context, at, first, sequence), 4 * self.cell.units)
            else:
                memset(self.row(context, at, state, sequence), 0, 4 * self.cell.units)

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef ptrdiff_t first = 0, time
        self.start(context, at, HIDDEN, FIRST_HIDDEN, self.has_hidden, count)
        if self.gates == 4:
            self.start(context, at, CELL, FIRST_CELL, self.has_cell, count)
        while first < count:
            for time in range(self.steps):
                self.run_time(
                    context, at, Span(first, min(count, first + SEQUENCES_AT_ONCE)),
                    self.steps - 1 - time if at.index[0] == self.backward_direction else time)
            first += SEQUENCES_AT_ONCE

    cdef void run_time(self, const Context* context, const Position* at, Span sequences,
                       ptrdiff_t time) noexcept nogil:
        """List the sequences that reach this time, advance them, and record their states."""
        cdef ptrdiff_t states[SEQUENCES_AT_ONCE]
        cdef ptrdiff_t sums[SEQUENCES_AT_ONCE]
        cdef ptrdiff_t live[SEQUENCES_AT_ONCE]
        cdef ptrdiff_t sequence, count = 0, size = 4 * self.cell.units
        cdef int32_t length
        cdef uint8_t* history = self.operand_at(context, at, HISTORY) + time * self.history_stride
        for sequence in range(sequences.begin, sequences.end):
            if self.has_lengths:
                memcpy(&length, self.operand(context, LENGTHS) + 4 * (at.index[1] + sequence), 4)
                if not 0 <= length <= self.steps:
                    self.fail(context)
                if time >= length:
                    memset(history + sequence * self.loop.strides[1][<int>HISTORY], 0, size)
                    continue
            live[count], sums[count] = sequence, count * self.row_bytes
            states[count] = sequence * self.loop.strides[1][<int>HIDDEN]
            memcpy(context.scratch + sums[count],
                   <uint8_t*>self.row(context, at, PROJECTED, sequence)
                   + time * self.projected_stride, self.gates * size)
            count += 1
        if not count:
            return
        cdef qnn_float_gemm_args product = plain_rows(states, sums, count, self.cell.units)
        product.input, product.output = self.operand_at(context, at, HIDDEN), context.scratch
        product.weights = self.weights + at.index[0] * self.direction_bytes
        self.advance_states(context, at, product)
        for sequence in live[:count]:
            memcpy(history + sequence * self.loop.strides[1][<int>HISTORY],
                   self.row(context, at, HIDDEN, sequence), size)

    cdef void advance_states(self, const Context* context, const Position* at,
                             qnn_float_gemm_args product) noexcept nogil:
        """`product` adds the hidden states' share to the sums; it lacks only its columns."""


cdef class RnnStep(RecurrentStep):
    cdef void advance_states(self, const Context* context, const Position* at,
                             qnn_float_gemm_args product) noexcept nogil:
        cdef ptrdiff_t index
        product.columns = self.cell.units
        self.kernels.floats.gemm.run(&product)
        for index in range(product.rows):
            self.kernels.floats.rnn_cell(
                <float*>(product.input + product.input_rows[index]),
                <float*>(product.output + product.output_rows[index]), &self.cell)


cdef class LstmStep(RecurrentStep):
    """The hidden states and the cells have the same strides."""

    cdef void advance_states(self, const Context* context, const Position* at,
                             qnn_float_gemm_args product) noexcept nogil:
        cdef ptrdiff_t index
        product.columns = 4 * self.cell.units
        self.kernels.floats.gemm.run(&product)
        for index in range(product.rows):
            self.kernels.floats.lstm_cell(
                <float*>(product.input + product.input_rows[index]),
                <float*>(self.operand_at(context, at, CELL) + product.input_rows[index]),
                <float*>(product.output + product.output_rows[index]), &self.cell)


cdef class GruStep(RecurrentStep):
    """The weights of the two gates are followed by the candidate's, packed by themselves."""

    cdef ptrdiff_t gate_bytes, bias_length
    cdef const float* candidate_bias

    def set_candidate(self, gate_bytes, bias):
        """A `bias`, for each direction, says that the reset gate applies after the product."""
        self.gate_bytes, self.candidate_bias = gate_bytes, <float*>self.keep(bias, np.float32)
        self.bias_length = 0 if bias is None else bias.shape[1]

    cdef void advance_states(self, const Context* context, const Position* at,
                             qnn_float_gemm_args product) noexcept nogil:
        cdef const qnn_float_layers* kernels = &self.kernels.floats
        cdef ptrdiff_t index, units = self.cell.units
        cdef qnn_float_gemm_args candidate = product
        cdef float* sums
        cdef float* hidden
        product.columns, candidate.columns = 2 * units, units
        kernels.gemm.run(&product)
        candidate.weights += self.gate_bytes
        if self.candidate_bias:
            candidate.bias = self.candidate_bias + at.index[0] * self.bias_length
            candidate.output += 4 * 4 * units
            kernels.gemm.run(&candidate)
        for index in range(product.rows):
            sums = <float*>(product.output + product.output_rows[index])
            hidden = <float*>(product.input + product.input_rows[index])
            kernels.gru_gates(sums + 3 * units, sums,
                              sums + 4 * units if self.candidate_bias else hidden, &self.cell)
        if not self.candidate_bias:
            candidate.input = product.output + 4 * 3 * units
            candidate.input_rows = product.output_rows
            candidate.output += 4 * 2 * units
            kernels.gemm.run(&candidate)
        for index in range(product.rows):
            sums = <float*>(product.output + product.output_rows[index])
            kernels.gru_update(<float*>(product.input + product.input_rows[index]), sums,
                               sums + 3 * units if self.candidate_bias else NULL, &self.cell)
