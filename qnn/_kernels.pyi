from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeVar, type_check_only

from qnn.arrays import Array, Shape

_Number = TypeVar("_Number", int, float)

BYTES: int
WORDS: int
SMALL_BYTES: int
SPLIT_SLACK: int
WINOGRAD_CHANNELS: int
SPARE_BYTES: int
HAS_OPENMP: bool
CONSTANT_SLOT: int
ARENA_SLOT: int
FIRST_ARRAY_SLOT: int
MAX_PIXEL_KINDS: int
CENTRED_TOGETHER: int
TO_SUMS: int
TO_FLOATS: int
TO_BYTES: int
TO_RECTIFIED: int
FLOAT_PANEL: int
LONGEST_FLOAT_PASS: int

@type_check_only
class GemmTile(Protocol):
    rows: int
    columns: int
    lanes: int
    depth: int
    centre: int
    joins_groups: bool
    rectifies: bool
    has_spare_adders: bool
    multiply_adds_per_cycle: int

@type_check_only
class DepthwiseTile(Protocol):
    width: int
    lanes: int
    depth: int
    centre: int
    rectifies: bool

@type_check_only
class FloatTile(Protocol):
    rows: int
    columns: int
    lanes: int

class InstructionSet:
    name: str
    supported: bool
    gemm: tuple[GemmTile | None, GemmTile, GemmTile | None]
    depthwise: tuple[DepthwiseTile | None, DepthwiseTile]
    float_tile: FloatTile

def instruction_sets() -> list[InstructionSet]: ...
def set_threads(chosen: int, default: int) -> None: ...
def get_threads() -> int: ...
def adopt_openmp(workers_spin: bool) -> None: ...
def before_fork() -> None: ...
def after_fork_in_child() -> None: ...
def program_key(arrays: tuple[Array, ...], settings: tuple[int, ...]) -> Hashable: ...
def describe(inputs: tuple[Any, ...], out: Any) -> tuple[Hashable, tuple[Array, ...]]: ...
def set_memory_handler(handler: object) -> object: ...
def call_program(
    operator: OperatorCall, program: Program, key: object, arrays: tuple[Array, ...], out: Any
) -> Any: ...
def count_setup(
    operator: OperatorCall, state: object, last: object, arrays: tuple[Array, ...], out: Any
) -> None: ...
def wrap_result(tensor_type: type, values: Array, program: Program, out: Any) -> Any: ...
def any_view_of(owner: Array, arrays: tuple[Array, ...]) -> bool: ...
def locate(arrays: tuple[Array, ...]) -> bytes: ...
def centre_weights(isa: InstructionSet, values: Array, zero_points: Array) -> Array: ...
def measure_weights(centred: Array) -> Array: ...
def interleave(rows: Array, group_bytes: int, panel: Array) -> None: ...
def winograd_weights(taps: Array, transformed: Array) -> None: ...

class MemoryPool:
    handler: object
    def __new__(cls, max_bytes: int) -> MemoryPool: ...
    def release(self) -> None: ...
    def counts(self) -> dict[str, int]: ...

class OperatorCall:
    def __call__(self, *inputs: Any, out: Any = None) -> Any: ...

class ModelCall:
    def __call__(self, *inputs: Any) -> Any: ...

class NamedCall:
    def run(self, call: Callable[..., Any], inputs: Mapping[str, Any]) -> dict[str, Any]: ...

class StandardFloats:
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

def least(a: _Number, b: _Number) -> _Number: ...
def most(a: _Number, b: _Number) -> _Number: ...
def derive(function: Callable[..., Any], *arguments: Any) -> Any: ...
def tape_of(value: object) -> Tape | None: ...

class Derived:
    def __init__(self, tape: Tape, index: int) -> None: ...
    @property
    def example(self) -> Any: ...
    def sizes(self) -> Shape: ...

class Tape:
    count: int
    def __init__(self, arrays: Sequence[Array]) -> None: ...
    def entry(self, number: float) -> int: ...
    def layout(self, index: int, free: Container[int]) -> tuple[Shape, Shape]: ...
    def contents(self, index: int) -> Derived: ...

class Template:
    def __init__(
        self,
        tape: Tape,
        chains: list[list[Step]],
        leases: Sequence[tuple[int, ...]],
        constants: list[Any],
        operands: Sequence[tuple[int, int]],
        outputs: list[Any],
        margin: int,
        traits: tuple[bool, bool],
    ) -> None: ...
    def resolve(self, arrays: tuple[Array, ...], value: Any) -> Any: ...
    def bind(
        self,
        arrays: tuple[Array, ...],
        arenas: list[Array],
        allocate: Callable[[int], Array],
        for_threads: bool,
    ) -> Program | None: ...

class Program:
    template: Any
    is_brief: bool
    is_fine_grained: bool
    arena_bytes: int
    scratch_bytes: int
    nbytes: int
    last_used: int
    def __init__(
        self, template: Template, outputs: Any, arenas: list[Any], allocate: Any
    ) -> None: ...
    def allocate_outputs(self) -> tuple[Array, ...]: ...
    def reserve(self) -> None: ...
    def run(
        self, arrays: tuple[Array, ...], threads: int = 0, times: Array | None = None
    ) -> None: ...
    def __call__(self, inputs: tuple[Array, ...], threads: int = 0) -> tuple[Array, ...]: ...

class Step:
    operand_count: int
    types: str
    complaint: str
    def share_out(self, max_team: float, checks_signals: bool) -> None: ...

class LoopStep(Step):
    def loop_over(self, shape: Shape, operand_strides: Sequence[Shape], unit: int = 1) -> None: ...

CHAIN_TILES: int

class RowStep(Step):
    block: int
    leader_shift: int
    def __init__(self, isa: InstructionSet, kernel: str, parameters: Any = None) -> None: ...
    def cover(self, size: int, itemsizes: Sequence[int]) -> None: ...
    def walk(self, index: int, shape: Sequence[int], strides: Sequence[int]) -> None: ...
    def repeat(self, index: int, period: int) -> None: ...
    def use_tile(self, index: int, tile: int) -> None: ...

class RowParametersStep(LoopStep):
    def __init__(self, isa: InstructionSet, kernel: str) -> None: ...

class WholeRowStep(LoopStep):
    def __init__(
        self,
        isa: InstructionSet,
        kernel: str,
        length: int,
        result_bytes: int,
        divisor: float = 1,
        kept: float = 1,
        epsilon: float = 0,
    ) -> None: ...

class ColumnStep(LoopStep):
    def __init__(
        self, isa: InstructionSet, kernel: str, rows: int, stride: int, divisor: int
    ) -> None: ...

class GatherStep(LoopStep):
    def __init__(self, isa: InstructionSet, length: int, stride: int, run_bytes: int) -> None: ...

class ScatterStep(LoopStep):
    def __init__(
        self, isa: InstructionSet, length: int, stride: int, run_bytes: int, adds: bool
    ) -> None: ...

class CopyStep(LoopStep):
    def __init__(self, isa: InstructionSet, run_bytes: int) -> None: ...

class TransposeStep(LoopStep):
    def __init__(self, isa: InstructionSet, rows: int, row_stride: int, itemsize: int) -> None: ...

class ChannelLookupStep(LoopStep):
    def __init__(self, isa: InstructionSet, tables: Array, channel_stride: int) -> None: ...

class PadStep(LoopStep):
    def __init__(
        self,
        isa: InstructionSet,
        inside: Sequence[tuple[int, int]],
        left: int,
        middle: int,
        right: int,
        value: int,
    ) -> None: ...

class PanelStep(Step):
    def __init__(
        self,
        isa: InstructionSet,
        matrix: Any,
        requantization: Any,
        shape: Shape,
        strides: Sequence[Shape],
        blocks: tuple[int, int],
        costs: tuple[float, float, float],
    ) -> None: ...

class ConvolutionStep(PanelStep):
    def set_runs(
        self,
        run_offsets: Sequence[int],
        run_bytes: int,
        patch_starts: Array | None,
        patch_offsets: Array | None,
        reach: int,
    ) -> None: ...
    def set_blocks(self, rows: int, block_bytes: int) -> None: ...
    def split_at(self, centre: int, weight_offset: int, limit: int, run_bytes: int) -> None: ...
    def skip_zeros(self, kinds: int, zero_runs: Array, pixels: int, pixel_kinds: Array) -> None: ...

class WinogradStep(PanelStep):
    def pair(self, words: int, products: Array) -> None: ...
    def set_image(
        self,
        input_shape: Shape,
        pixel_strides: Shape,
        corner: Shape,
        output_size: Shape,
        padding: Array,
    ) -> None: ...
    def set_blocks(self, tiles: int, tile_bytes: int, sum_bytes: int) -> None: ...

class RescaleStep(LoopStep):
    def __init__(
        self, isa: InstructionSet, requantization: Any, parts: int, part_stride: int
    ) -> None: ...

class DepthwiseStep(LoopStep):
    def __init__(
        self,
        isa: InstructionSet,
        packed: Any,
        requantization: Any,
        taps: Sequence[Shape],
        length: int,
        input_period: int,
        padding: int,
    ) -> None: ...
    def set_rows(
        self,
        input_rows: int,
        pitch: int,
        output_pitch: int,
        before: int,
        dilation: int,
        band_rows: int,
    ) -> None: ...

class PoolStep(LoopStep):
    def __init__(
        self,
        isa: InstructionSet,
        rows: Array,
        columns: Array,
        channels: int,
        row_stride: int,
        column_stride: int,
    ) -> None: ...
    def average(self, input_zero_point: int, ratio: float, limits: Any) -> None: ...
    def join(self, begin: int, end: int, stride: int, channels: int) -> None: ...

class FloatPoolStep(PoolStep):
    def __init__(
        self,
        isa: InstructionSet,
        rows: Array,
        columns: Array,
        channels: int,
        row_stride: int,
        column_stride: int,
        averages: bool,
    ) -> None: ...

class FloatBilinearStep(BilinearStep): ...

class FloatConvolutionStep(ConvolutionStep):
    def set_layer(
        self,
        bias: Array,
        bounds: tuple[float, float],
        slopes: Array | None,
        run_offsets: Sequence[int],
        run_length: int,
        rows: int,
    ) -> None: ...
    def stream_ahead(self, unless_zero: int) -> None: ...
    def add_rows(self, stride: int, columns: int) -> None: ...

class FloatWinogradStep(WinogradStep):
    def set_layer(self, weights: Array, bias: Array, bounds: tuple[float, float]) -> None: ...

class FloatProductStep(LoopStep):
    def __init__(
        self, isa: InstructionSet, depth: int, columns: int, weight_stride: int
    ) -> None: ...

class FloatDepthwiseStep(LoopStep):
    def __init__(
        self,
        isa: InstructionSet,
        weights: Array,
        bias: Array,
        bounds: tuple[float, float],
        channels: int,
        axes: Sequence[Shape],
    ) -> None: ...

class AttentionStep(LoopStep):
    def __init__(
        self,
        isa: InstructionSet,
        key: Any,
        value: Any,
        scale: float,
        is_causal: bool,
        has_key_mask: bool,
        has_pair_mask: bool,
    ) -> None: ...

class RecurrentStep(LoopStep):
    def __init__(
        self,
        isa: InstructionSet,
        weights: Array,
        gates: int,
        units: int,
        cell: Any,
        backward_direction: int,
    ) -> None: ...
    def set_time(
        self, steps: int, history_stride: int, projected_stride: int, given: Sequence[bool]
    ) -> None: ...

class RnnStep(RecurrentStep): ...
class LstmStep(RecurrentStep): ...

class GruStep(RecurrentStep):
    def set_candidate(self, gate_bytes: int, bias: Array | None) -> None: ...

class InterleaveStep(LoopStep):
    def __init__(self, isa: InstructionSet, length: int, planes: int) -> None: ...

class ResizeStep(LoopStep):
    def __init__(
        self, isa: InstructionSet, rows: Array, columns: Array, width: int, channels: int
    ) -> None: ...

class NearestStep(ResizeStep): ...

class ResampleStep(LoopStep):
    def __init__(
        self, isa: InstructionSet, spans: Array, weights: Array, taps: int, length: int
    ) -> None: ...

class FrameStep(LoopStep):
    def __init__(
        self, isa: InstructionSet, tables: Array, fill: int, rows: Any, columns: Any
    ) -> None: ...
    def place(
        self, frame_width: int, strides: Shape, corner: Shape, sizes: Shape, width: int
    ) -> None: ...

class BilinearStep(ResizeStep):
    def round_into(
        self, input_zero_point: int, ratio: float, limits: Any, row_length: int
    ) -> None: ...

class ArgMaxStep(LoopStep):
    def __init__(self, isa: InstructionSet, length: int) -> None: ...

class SoftmaxStep(LoopStep):
    def __init__(
        self,
        isa: InstructionSet,
        length: int,
        powers: Array,
        counts: Array,
        scale: float | None,
        zero_point: int,
    ) -> None: ...

class QuantizeRowsStep(RowStep):
    def __init__(
        self,
        isa: InstructionSet,
        size: int,
        length: int,
        scales: int,
        zero_points: int,
        values: int,
    ) -> None: ...

class RangeStep(RowStep):
    def __init__(self, isa: InstructionSet, size: int, length: int) -> None: ...

class QuantizeSamplesStep(Step):
    def __init__(self, isa: InstructionSet, count: int, length: int, is_onnx: bool) -> None: ...

UNSCALED: int
SCALED_IN_TURN: int
SCALED_AT_ONCE: int

class DynamicStep(ConvolutionStep):
    def set_scaling(
        self, scaling: int, range_step: int, weight_sums: Array, weight_scales: Array, bias: Array
    ) -> None: ...
