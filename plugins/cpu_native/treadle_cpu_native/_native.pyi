import enum
from collections.abc import Sequence
from typing import overload

from torch import Tensor

ANY_NODE: int
BLOCK_TOKENS: int
LOGITS: int
PANEL_ROWS: int
RANK_COLUMNS: int
RANK_TILE: int
STAMP: str

class CacheType(enum.Enum):
    float16 = 0
    bfloat16 = 1
    float32 = 2
    int8 = 3
    int16 = 4
    rot_int8 = 5

class Function(enum.Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    relu = 3
    sigmoid = 4
    identity = 5

class Runtime:
    @overload
    def __init__(self, tier: str, threads: int) -> None: ...
    @overload
    def __init__(self, tier: str, threads: Sequence[int], nodes: Sequence[int]) -> None: ...
    def worker_ids(self) -> list[int]: ...
    def node_bytes(self) -> list[int]: ...
    def linger(self, seconds: float) -> None: ...
    def peak_bandwidth(self, bytes: int) -> float: ...
    def peak_integer_rate(self, tier: str) -> float: ...

class OpProfile:
    seconds: float
    bytes: float
    products: float
    fork_joins: int
    tasks: int

class PackedWeight:
    format: int  # its place in formats()
    rows: int
    columns: int
    def __init__(
        self,
        runtime: Runtime,
        format: str,
        codes: Tensor,
        scales: Tensor | None = None,
        offsets: Tensor | None = None,
        scale_units: Tensor | None = None,
        offset_units: Tensor | None = None,
        column_scales: Tensor | None = None,
        row_scales: Tensor | None = None,
    ) -> None: ...

class Adapter:
    def add(
        self,
        site: int,
        first_panel: int,
        columns: int,
        is_half: bool,
        scale: float,
        a: Tensor,
        b: Tensor,
    ) -> None: ...

class ExpertMatrices:
    def __init__(
        self, weights: Sequence[PackedWeight], biases: Sequence[Sequence[float]]
    ) -> None: ...

class KvCache:
    block_bytes: int
    def __init__(
        self, type: CacheType, layers: int, heads: int, head_size: int, blocks: int
    ) -> None: ...
    def copy_block(self, source: int, target: int) -> None: ...
    def read_block(self, block: int, out: Tensor) -> None: ...
    def write_block(self, block: int, data: Tensor) -> None: ...

class Value:
    buffer: int
    stride: int
    offset: int
    columns: int
    selected: bool
    def __init__(
        self, buffer: int, stride: int, offset: int, columns: int, selected: bool
    ) -> None: ...

class Step:
    def __len__(self) -> int: ...
    def embed(self, weight: PackedWeight, out: Value, /) -> None: ...
    def embed_positions(self, weight: PackedWeight, offset: int, out: Value, /) -> None: ...
    def embed_types(self, weight: PackedWeight, out: Value, /) -> None: ...
    def input(self, index: int, out: Value, /) -> None: ...
    def layer_norm(
        self,
        x: Value,
        weight: Sequence[float],
        bias: Sequence[float],
        epsilon: float,
        out: Value,
        /,
    ) -> None: ...
    def rms_norm(
        self, x: Value, weight: Sequence[float], epsilon: float, out: Value, /
    ) -> None: ...
    def linear(
        self,
        x: Value,
        weight: PackedWeight,
        bias: Sequence[float],
        gate: Function | None,
        residual: Value | None,
        out: Value,
        activation: Function | None = None,
        site: int | None = None,
    ) -> None: ...
    def rotary_table(
        self, frequencies: Sequence[float], amplitude: float, out: Value, /
    ) -> None: ...
    def axial_table(
        self,
        coordinates: Value,
        axes: Sequence[int],
        frequencies: Sequence[float],
        amplitude: float,
        out: Value,
        /,
    ) -> None: ...
    def rotary(self, x: Value, table: Value, head_size: int, out: Value, /) -> None: ...
    def write_cache(
        self, cache: KvCache, group: int, layer: int, keys: Value, values: Value, /
    ) -> None: ...
    def attention(
        self,
        cache: KvCache,
        group: int,
        layer: int,
        scale: float,
        window: int,
        soft_cap: float,
        sinks: Sequence[float],
        queries: Value,
        out: Value,
        ahead: Value | None = None,
    ) -> None: ...
    def bidirectional_attention(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        head_size: int,
        scale: float,
        rounded: bool,
        out: Value,
        /,
    ) -> None: ...
    def activate(self, function: Function, gated: bool, x: Value, out: Value, /) -> None: ...
    def soft_cap(self, x: Value, limit: float, out: Value, /) -> None: ...
    def clamp(self, x: Value, low: float, high: float, out: Value, /) -> None: ...
    def scale(self, x: Value, factor: float, out: Value, /) -> None: ...
    def scale_columns(self, x: Value, factors: Sequence[float], out: Value, /) -> None: ...
    def scale_by_position(self, x: Value, growth: float, period: int, out: Value, /) -> None: ...
    def multiply(self, function: Function, x: Value, gate: Value, out: Value, /) -> None: ...
    def route(
        self,
        logits: Value,
        top_k: int,
        by_sigmoid: bool,
        normalize: bool,
        epsilon: float,
        bias: Sequence[float],
        scales: Sequence[float],
        out: Value,
        /,
    ) -> None: ...
    def experts(
        self,
        x: Value,
        routes: Value,
        gates: ExpertMatrices,
        ups: ExpertMatrices,
        downs: ExpertMatrices,
        function: Function,
        limit: float | None,
        sharpness: float,
        out: Value,
    ) -> None: ...
    def causal_conv(
        self,
        x: Value,
        taps: Sequence[float],
        size: int,
        bias: Sequence[float],
        function: Function,
        state: int,
        out: Value,
        /,
    ) -> None: ...
    def delta_rule(
        self,
        mixed: Value,
        a: Value,
        b: Value,
        key_heads: int,
        key_size: int,
        value_size: int,
        rates: Sequence[float],
        bias: Sequence[float],
        state: int,
        out: Value,
        /,
    ) -> None: ...
    def concat(self, parts: Sequence[Value], out: Value, /) -> None: ...
    def select_columns(self, x: Value, columns: Sequence[int], out: Value, /) -> None: ...
    def add(self, a: Value, b: Value, out: Value, /) -> None: ...
    def select_rows(self, x: Value, out: Value, /) -> None: ...
    def run(
        self,
        runtime: Runtime,
        tokens: Tensor,
        positions: Tensor,
        starts: Tensor,
        groups: Sequence[tuple[Tensor, Tensor]],
        logit_rows: Tensor,
        logits: Tensor,
        states: Tensor | None = None,
        sources: Tensor | None = None,
        targets: Tensor | None = None,
        profiled: bool = False,
        token_types: Tensor | None = None,
        adapters: Sequence[Adapter] = (),
        adapter_indexes: Tensor | None = None,
        inputs: Sequence[Tensor] = (),
    ) -> list[OpProfile]: ...

def binding_error(node: int) -> int: ...
def cpu_features() -> set[str]: ...
def formats() -> list[str]: ...
def tiers() -> list[tuple[str, set[str]]]: ...
def head_bytes(type: CacheType, head_size: int) -> int: ...
def read_rows(runtime: Runtime, weight: PackedWeight, rows: Tensor, out: Tensor) -> None: ...
def matmul(runtime: Runtime, x: Tensor, weight: PackedWeight, out: Tensor) -> None: ...
def write_cache(
    runtime: Runtime, cache: KvCache, layer: int, keys: Tensor, values: Tensor, slots: Tensor
) -> None: ...
def attention(
    runtime: Runtime,
    cache: KvCache,
    layer: int,
    scale: float,
    window: int,
    soft_cap: float,
    positions: Tensor,
    starts: Tensor,
    block_tables: Tensor,
    queries: Tensor,
    out: Tensor,
) -> None: ...
def draw_tokens(
    runtime: Runtime,
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    uniform: Tensor,
    out: Tensor,
) -> None: ...
