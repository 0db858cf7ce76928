"""A plan is a plain value: which edges are 8-bit, and why any layer stays in float.

Observer insertion and lowering only apply it, and `summary` only prints it. It refers to nodes by
name, and is pickled with prepared and converted models.
"""

from dataclasses import dataclass, field

from torch import Tensor

from fxq.observers.reading import ObserverFactory


@dataclass
class Edge:
    """A value that has a grid: from an observer, or from a standalone module's port."""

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


@dataclass
class WeightPlan:
    factory: ObserverFactory
    pair_limit: bool
    path: str | None  # of the float weight in the user's tree, unless the graph computes it
    row_quant_max: int | None = None  # set if the layer is dynamic
    gain: Tensor | None = None  # what folding a norm multiplied the weight by
    fake_quantizer: str = ""  # its node, in a model prepared for training


@dataclass
class Step:
    """Nodes that become one int8 op. Edges are indexes into `Plan.edges`."""

    nodes: list[str]
    inputs: list[int | None]  # None where the op reads float
    output: int | None  # None if the op writes float
    inner: int | None = None  # a layer's own output, before its residual add
    weight: WeightPlan | None = None
    is_table: bool = False


@dataclass
class Arrival:
    """A value that comes in as int8: a marked input, or a standalone module's result."""

    edge: int
    float_readers: list[str]


@dataclass
class Departure:
    """An argument that must be int8: a marked output, or an input of a standalone module."""

    reader: str
    slot: int | str  # its position or keyword
    source: int | None  # None if the value is float
    target: int


@dataclass
class LayerReport:
    path: str
    pattern: str
    macs: int  # in one call of the graph on the example
    reason: str | None  # why it is in float
    output: str = "float"
    is_dynamic: bool = False


@dataclass
class Plan:
    edges: list[Edge] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    layers: list[LayerReport] = field(default_factory=list)
    arrivals: list[Arrival] = field(default_factory=list)
    departures: list[Departure] = field(default_factory=list)
    ports: dict[str, int] = field(default_factory=dict)  # the edge of "input_grid_0" and the like
    is_lowered: bool = False
