"""The plan: which edges are 8-bit, which nodes fuse, and why any layer stays in float.

Observer insertion and lowering only apply it, and `summary` only prints it. It refers to nodes by
name, and is pickled with prepared and converted models.
"""

from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor

from fxq.ir.weights import WeightTable, WeightUse
from fxq.observers.reading import Mode, ObserverFactory
from fxq.stored import Stored


@dataclass
class Edge(Stored):
    """A value that has qparams: from an observer, or from a standalone module's port."""

    value: str
    description: str  # in the user's terms
    factory: ObserverFactory | None
    # Set if the value is float, and is quantized for these nodes alone.
    readers: list[str] = field(default_factory=list)
    is_rounded: bool = True  # or only recorded, for other runtimes
    port: tuple[str, str] | None = None  # a standalone module's path, and its port's name
    observer: str = ""  # the observer's node
    activation: str = ""  # in training: the ReLU or ReLU6 that its fake quantizer took over
    skipped: int = 0  # NaN and infinity in calibration; filled in by convert
    seen: tuple[float, float] | None = None  # all that calibration saw lies within; from convert
    faintest: float = 0  # the least peak of an item in calibration, if that is known
    knows_extremes: bool = True  # or else `seen` is a wide guess
    smoothing: Tensor | None = None  # multiplies the channels of a float value before it is rounded
    channels: tuple[int, ...] = ()  # `[channels, 1...]`, if it is per-channel
    padding_seen: tuple[float, float] = (0, 0)  # at masked positions, which no observer is shown

    @property
    def is_unobserved(self) -> bool:
        """Whether convert has found that its observer saw no data."""
        return self.port is None and self.seen is None


@dataclass
class Step(Stored):
    """Nodes that become one int8 op. Edges are indexes into `Plan.edges`."""

    nodes: list[str]
    inputs: list[int | None]  # None where the op reads float
    output: int | None  # None if the op writes float
    inner: int | None = None  # a layer's own output, before its residual add
    weight: WeightUse | None = None
    is_table: bool = False

    def edges(self) -> set[int]:
        return {edge for edge in (*self.inputs, self.output, self.inner) if edge is not None}


@dataclass
class Arrival(Stored):
    """A value that comes in as int8: a marked input, or a standalone module's result."""

    edge: int
    float_readers: list[str]


@dataclass
class Departure(Stored):
    """An argument that must be int8: a marked output, or an input of a standalone module."""

    reader: str
    slot: int | str  # its position or keyword
    source: int | None  # None if the value is float
    target: int


@dataclass
class LayerReport(Stored):
    path: str  # of the module that does the work
    pattern: str
    macs: int  # in one call of the graph on the example
    weights: int = 0
    float_bytes: int = 4  # of each weight
    reason: str | None = None  # why it is in float
    output: str = "float"
    mode: Mode = Mode.STATIC
    bits: int = 8
    is_native: bool = False  # every engine leaves it to fxq's own kernels
    is_excluded: bool = False  # it is in float because the user asked for that
    was_called: bool = True  # by the example
    node: str = ""
    name: str = ""  # where its weight is, if that is elsewhere
    choice: str = ""  # why it has its mode, if fxq chose that

    def planned(self, use: WeightUse) -> Self:
        self.mode, self.bits = use.mode, use.format.bits
        self.is_native |= use.mode is Mode.WEIGHT_ONLY
        return self


@dataclass
class Plan(Stored):
    edges: list[Edge] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    layers: list[LayerReport] = field(default_factory=list)
    arrivals: list[Arrival] = field(default_factory=list)
    departures: list[Departure] = field(default_factory=list)
    ports: dict[str, int] = field(default_factory=dict)  # the edge of "input_grid_0" and the like
    is_lowered: bool = False

    @property
    def has_ports(self) -> bool:
        return bool(self.arrivals or self.departures)


@dataclass
class Outcome(Stored):
    """What `quantize` measured."""

    error: float  # of the model's result; NaN if nothing could be compared
    is_unseen: bool  # that was on data which the ranges and the techniques had not seen
    choices: dict[str, str] | None = None  # for "auto": why each module left its fastest mode
    is_chaotic: bool = False


@dataclass
class ModelPlan(Stored):
    """What is known of the model as a whole, and of the layers that are in no graph."""

    macs: dict[str, int]  # on the example, by innermost module, less those of `layers`
    untraced: dict[str, str]  # module path to reason
    weighted: dict[str, LayerReport]  # the modules to list, as they are in float
    layers: list[LayerReport] = field(default_factory=list)
    weights: WeightTable = field(default_factory=WeightTable)
    engine: str = ""  # set by convert, unless it is the machine's default
    is_converted: bool = False
    notes: list[str] | None = None  # set if it was loaded, and then `layers` is the whole summary
    outcome: Outcome | None = None
    qconfigs: dict[str, Any] | None = (
        None  # in calibration: the mapping, for training to go on with
    )

    def uncalled(self) -> list[str]:
        """The layers that would be quantized if the example had used them."""
        busy = {*self.macs, *(layer.path for layer in self.layers)}
        idle = (r for r in self.weighted.values() if not (r.was_called or r.is_excluded))
        return [r.path for r in idle if r.weights and r.path not in busy]
