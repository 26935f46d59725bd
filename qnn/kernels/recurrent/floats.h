// The element-wise part of a step of an RNN, an LSTM or a GRU.

QNN_INLINE floats within(floats x, float limit) { return clamped(x, splat(-limit), splat(limit)); }

QNN_INLINE floats gate_of(floats sum, qnn_cell p) {
  const floats x = within(sum, p.clip);
  if (p.slope) return clamped(fused(x, splat(p.slope), splat(p.middle)), splat(0), splat(1));
  return sigmoid_of(x);
}

QNN_INLINE floats squashed(floats x, qnn_cell p) {
  return p.rectifies ? greater(splat(0), x) : tanh_of(x);
}

// A short vector takes the same code as a whole one: the functions here are long.
#define FOR_EACH_UNIT(cell)                                                          \
  for (ptrdiff_t i = 0, n; n = at_most(cell.units - i, FLOAT_LANES), i < cell.units; \
       i += FLOAT_LANES)
#define SUM(gate) load_some(sums + gate * p.units + i, n)

static void rnn_cell(float *hidden, const float *sums, const qnn_cell *parameters) {
  const qnn_cell p = *parameters;
  FOR_EACH_UNIT(p) store_some(hidden + i, canonical(squashed(within(SUM(0), p.clip), p)), n);
}

static void lstm_cell(float *hidden, float *cell, const float *sums, const qnn_cell *parameters) {
  const qnn_cell p = *parameters;
  // Two loops, because one would be a single long chain that the CPU cannot overlap with the next.
  FOR_EACH_UNIT(p) {
    const floats admitted = gate_of(SUM(0), p) * squashed(within(SUM(3), p.clip), p);
    const floats c = fused(gate_of(SUM(2), p), load_some(cell + i, n), admitted);
    store_some(cell + i, canonical(within(c, p.cell_clip)), n);
  }
  FOR_EACH_UNIT(p) {
    const floats h = gate_of(SUM(1), p) * squashed(load_some(cell + i, n), p);
    store_some(hidden + i, canonical(h), n);
  }
}

static void gru_gates(float *product, float *sums, const float *memory,
                      const qnn_cell *parameters) {
  const qnn_cell p = *parameters;
  FOR_EACH_UNIT(p) {
    store_some(product + i, gate_of(SUM(1), p) * load_some(memory + i, n), n);
    store_some(sums + i, gate_of(SUM(0), p), n);
  }
}

static void gru_update(float *hidden, const float *sums, const float *addend,
                       const qnn_cell *parameters) {
  const qnn_cell p = *parameters;
  FOR_EACH_UNIT(p) {
    const floats candidate =
        squashed(within(addend ? SUM(2) + load_some(addend + i, n) : SUM(2), p.clip), p);
    const floats h = fused(SUM(0), load_some(hidden + i, n), (1 - SUM(0)) * candidate);
    store_some(hidden + i, canonical(h), n);
  }
}

#undef SUM
