"""A plan is a plain value: which edges are 8-bit, and why any layer stays in float.

Observer insertion and lowering only apply it, and `summary` only prints it. It refers to nodes by
name, and is pickled with prepared and converted models.
"""

from dataclasses import dataclass, field

from torch import Tensor

from fxq.config.qconfig import ObserverFactory


@dataclass
class Edge:
    """A value whose range is observed, and that therefore gets a grid."""

    value: str
    description: str  # in the user's terms
    factory: ObserverFactory
    # Set if the value is float, and is quantized for these nodes alone.
    readers: list[str] = field(default_factory=list)
    observer: str = ""  # the observer's node
    skipped: int = 0  # NaN and infinity in calibration; filled in by convert


@dataclass
class WeightPlan:
    factory: ObserverFactory
    pair_limit: bool
    path: str  # of the float weight in the user's tree
    gain: Tensor | None = None  # what folding a norm multiplied it by


@dataclass
class Step:
    """A chain of nodes that becomes one int8 op. Edges are indexes into `Plan.edges`."""

    nodes: list[str]
    inputs: list[int | None]  # None for a float residual
    output: int | None  # None if the op writes float
    inner: int | None = None  # a layer's own output, before its residual add
    weight: WeightPlan | None = None


@dataclass
class LayerReport:
    path: str
    pattern: str
    macs: int  # in one call of the graph on the example
    reason: str | None  # why it is in float
    output: str = "float"


@dataclass
class Plan:
    edges: list[Edge] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    layers: list[LayerReport] = field(default_factory=list)
    is_lowered: bool = False
