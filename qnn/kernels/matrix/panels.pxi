# What direct and Winograd convolution share: blocks of rows times panels of weights, over threads.

cdef enum:
    MAX_KINDS = 32
    MOST_HELPED = 3  # peers that a thread asks for work; each look is a cache miss
    CYCLES_TO_HELP = 100_000  # a shorter step gains less than those misses cost

# One row of the table that packing.py builds.
cdef struct Panel:
    ptrdiff_t start, size  # of its weights, in bytes
    ptrdiff_t input_offset, channel, columns, first_vector

# What dividing a step between threads costs, in cycles.
cdef struct Costs:
    double compute, weights, inputs

# The rows that a thread has made ready in its scratch.
cdef struct Block:
    ptrdiff_t first, rows
    Position at
    ptrdiff_t kind_starts[MAX_KINDS + 1]


cdef class PanelStep(Step):
    """Each thread owns some rows and panels, which it takes a block and a panel at a time.

    A thread that has finished takes pieces of its neighbours', since cores are seldom equally fast.
    """

    cdef const qnn_gemm_kernel* tile
    cdef const uint8_t* weights
    cdef const Panel* panels
    cdef qnn_requantization requantization
    cdef Loop loop
    cdef Costs costs
    cdef ptrdiff_t panel_count, rows, block_rows, row_unit, channels
    cdef bint joins_panels  # whether `multiply` takes consecutive panels as one, for a single row

    def __init__(self, isa, matrix, requantization, shape, strides, blocks, costs):
        """`blocks` is the most rows in one, and the multiple at which they are cut."""
        if requantization is None:  # a float layer, which has tiles of its own
            self.requantization.result = QNN_TO_FLOATS
        else:
            self.tile = &self.kernels.gemm[<int>matrix.element]
            self.requantization = self.keep_requantization(requantization)
        self.weights = <uint8_t*>self.keep(matrix.data, np.uint8)
        self.panels = <Panel*>self.keep(matrix.panels, np.intp)
        self.panel_count = len(matrix.panels)
        self.channels = self.channels_of(Span(0, self.panel_count)).end
        self.set(&self.rows, set_loop(self, &self.loop, shape, strides))
        self.set(&self.block_rows, blocks[0])
        self.row_unit = blocks[1]
        self.set_real(&self.costs.compute, costs[0])
        self.set_real(&self.costs.weights, costs[1])
        self.set_real(&self.costs.inputs, costs[2])

    cdef void prepare(self, const Context* context, Block* block) noexcept nogil:
        pass

    cdef void multiply(self, const Context* context, const Block* block, const Panel* panel,
                       bint is_last) noexcept nogil:
        pass

    cdef void finish_block(self, const Context* context, const Block* block,
                           Span channels) noexcept nogil:
        pass

    cdef void finish_channels(self, const Context* context, ptrdiff_t start, ptrdiff_t pixels,
                              Span done) noexcept nogil:
        cdef ptrdiff_t size = result_bytes(self.requantization.result)
        self.finish_pixels(
            context, start, pixels, size * self.channels, Span(size * done.begin, size * done.end))

    cdef inline Span channels_of(self, Span panels) noexcept nogil:
        cdef const Panel* last = &self.panels[panels.end - 1]
        return Span(self.panels[panels.begin].channel, last.channel + last.columns)

    cdef int panel_parts(self, int team) noexcept nogil:
        """Sharing out rows rereads the weights; sharing out panels, the inputs."""
        cdef int across, best = 1
        cdef double cost, lowest = -1, rows, columns
        for across in range(1, team + 1):
            if team % across == 0:
                rows = <double>share(self.rows, 1, 0, team // across).end / self.rows
                columns = <double>self.channels_of(share(self.panel_count, 1, 0, across)).end
                cost = (self.costs.compute * rows + self.costs.weights) * columns / self.channels
                cost += self.costs.inputs * rows
                if lowest < 0 or cost < lowest:
                    best, lowest = across, cost
        return best

    cdef void run_span(self, const Context* context, Span rows) noexcept nogil:
        cdef Block block
        block.rows = 0
        self.run_part(context, &block, rows, Span(0, self.panel_count), NULL)

    cdef void run(self, const Context* context) noexcept nogil:
        cdef bint helps = self.costs.compute >= CYCLES_TO_HELP
        cdef int across, peer, owner
        cdef Block block
        block.rows = 0
        if context.team == 1:
            self.run_span(context, Span(0, self.rows))
            return
        across = self.panel_parts(context.team)
        for peer in range(min(context.team, 1 + MOST_HELPED) if helps else 1):
            owner = (context.thread + peer) % context.team
            self.run_part(
                context, &block, share(self.rows, 1, owner // across, context.team // across),
                share(self.panel_count, 1, owner % across, across),
                &context.counters[owner].tickets[context.turn] if helps else NULL)

    cdef void run_part(self, const Context* context, Block* block, Span rows, Span panels,
                       qnn_tickets* tickets) noexcept nogil:
        cdef ptrdiff_t width = panels.end - panels.begin, height = rows.end - rows.begin
        cdef ptrdiff_t blocks = 1 if height == 1 else ceil_div(height, self.block_rows)
        cdef ptrdiff_t previous, number
        cdef ptrdiff_t piece = qnn_tickets_take(tickets) if tickets else 0
        cdef Span own, unfinished
        cdef const Panel* panel
        cdef Panel joined
        while piece < blocks * width:
            number = 0 if piece < width else piece // width  # a division shows in a small layer
            own = share(height, self.row_unit, number, blocks)  # equal: each reads all the weights
            if not block.rows or block.first != rows.begin + own.begin:
                block.first, block.rows = rows.begin + own.begin, own.end - own.begin
                seek(&self.loop, &block.at, block.first)
                self.prepare(context, block)
            # Followers prefer long runs of channels, so they wait while the panels are consecutive.
            unfinished.begin = unfinished.end = panels.begin + piece - number * width
            while True:
                panel = self.panels + unfinished.end
                unfinished.end += 1
                if height == 1 and self.joins_panels and not tickets:
                    joined, unfinished.end, piece = panel[0], panels.end, width - 1
                    joined.columns, panel = self.channels_of(panels).end - joined.channel, &joined
                self.multiply(context, block, panel, unfinished.end == panels.end)
                previous, piece = piece, qnn_tickets_take(tickets) if tickets else piece + 1
                if piece != previous + 1 or unfinished.end == panels.end:
                    break
            self.finish_block(context, block, self.channels_of(unfinished))
