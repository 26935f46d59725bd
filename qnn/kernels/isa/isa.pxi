# The instruction sets' tables, and the tile geometry that packing needs from them.

from types import SimpleNamespace

BYTES, WORDS, SMALL_BYTES = QNN_BYTES, QNN_WORDS, QNN_SMALL_BYTES
TO_SUMS, TO_FLOATS = QNN_TO_SUMS, QNN_TO_FLOATS
TO_BYTES, TO_RECTIFIED = QNN_TO_BYTES, QNN_TO_RECTIFIED
SPLIT_SLACK, WINOGRAD_CHANNELS = QNN_SPLIT_SLACK, QNN_WINOGRAD_CHANNELS


cdef class InstructionSet:
    """`gemm` and `depthwise` hold a tile's geometry for each element type, or None for no tile."""

    cdef qnn_kernels table
    cdef readonly str name
    cdef readonly bint supported
    cdef readonly tuple gemm, depthwise
    cdef readonly object float_tile


cdef object gemm_geometry(const qnn_gemm_kernel* tile):
    if not tile.run:
        return None
    cdef bint spare_adders = tile.has_spare_adders != NULL and tile.has_spare_adders()
    cdef bint narrow = spare_adders and tile.lanes == 16  # Zen 4 runs such vectors as two halves
    return SimpleNamespace(
        rows=tile.rows, columns=tile.columns, lanes=tile.lanes, depth=tile.depth,
        centre=tile.centre, joins_groups=tile.joins_groups,
        has_spare_adders=spare_adders, rectifies=tile.rectifies,
        multiply_adds_per_cycle=tile.multiply_adds_per_cycle // (1 + narrow),
    )


cdef object depthwise_geometry(const qnn_depthwise_kernel* tile):
    if not tile.run:
        return None
    return SimpleNamespace(width=tile.width, lanes=tile.lanes, depth=tile.depth,
                           centre=tile.centre, rectifies=tile.rectifies)


def instruction_sets():
    """Return every instruction set of this build, slowest first."""
    cdef qnn_instruction_set found[QNN_MAX_INSTRUCTION_SETS]
    cdef InstructionSet isa
    cdef int index, element
    sets = []
    for index in range(qnn_instruction_sets(found)):
        isa = InstructionSet()
        qnn_complete_kernels(&isa.table, &found[index])
        isa.name, isa.supported = found[index].name.decode(), found[index].supported
        isa.gemm = tuple(
            [gemm_geometry(&isa.table.gemm[element]) for element in range(<int>QNN_ELEMENTS)])
        isa.depthwise = tuple(
            [depthwise_geometry(&isa.table.depthwise[element]) for element in range(2)])
        tile = isa.table.floats.gemm
        isa.float_tile = SimpleNamespace(rows=tile.rows, columns=tile.columns, lanes=tile.lanes)
        sets.append(isa)
    return sets
