"""The weight table: each weight of a model that is quantized, with its uses and their formats."""

import enum
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Self

from torch import Tensor, nn

from fxq.formats.base import WeightFormat
from fxq.formats.int8 import Int8Format
from fxq.formats.tuning import Tuning
from fxq.observers.reading import Mode
from fxq.ops.weight_calls import Role
from fxq.paths import join
from fxq.stored import Stored


class Route(Stored, enum.Enum):
    """How the model reaches a weight."""

    GRAPH = "graph"  # by a node of a traced graph
    FUNCTIONAL = "functional"  # by Python code that passes it to `F.linear` or the like
    RECURRENT = "recurrent"  # inside an LSTM or a GRU


@dataclass(eq=False)
class WeightUse(Stored):
    """One layer that computes with a weight, and what its qconfig makes of that."""

    route: Route
    role: Role
    path: str | None  # from its graph, or else from the model; None if the graph computes it
    format: WeightFormat
    mode: Mode
    inputs_first: bool = False  # as in `x @ weight`
    row_quant_max: int = 255  # where the input is quantized per token
    gain: Tensor | None = None  # what folding a norm multiplied the weight by
    fake_quantizer: str = ""  # in training: its node, or else its path from the model
    tuning: Tuning | None = None  # until convert has applied it
    experts: dict[int, Tuning] | None = None  # in its place, for a stack of matrices
    input_mean: Tensor | None = None  # of each group's inputs, if the bias is to be corrected

    @property
    def is_embedding(self) -> bool:
        return self.role is Role.TABLE

    @property
    def int8_format(self) -> Int8Format:
        """The format, where no other can be: in training, and for a computed weight."""
        assert isinstance(self.format, Int8Format)
        return self.format


@dataclass(eq=False)
class Weight(Stored):
    """One float tensor. A rule may give its uses different formats, which unties them."""

    paths: list[str] = field(default_factory=list)  # several, if it is tied
    uses: list[WeightUse] = field(default_factory=list)


@dataclass
class WeightTable(Stored):
    weights: list[Weight] = field(default_factory=list)  # in the order of their first uses
    by_path: dict[str, Weight] = field(default_factory=dict)  # those with no use too

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """A table with no uses yet, which knows the weights that are tied."""
        found = defaultdict[Tensor, Weight](Weight)
        for place, module in model.named_modules():
            for name, tensor in module.named_parameters(recurse=False):
                found[tensor].paths.append(join(place, name))
        named = model.named_parameters(remove_duplicate=False)
        return cls([], {path: found[tensor] for path, tensor in named if tensor.dim() > 1})

    def add(self, use: WeightUse, graph_path: str = "") -> None:
        path = join(graph_path, use.path or "")
        weight = self.by_path.setdefault(path, Weight([path])) if use.path else Weight([path])
        self.weights += [] if weight.uses else [weight]
        weight.uses.append(use)

    def remove(self, unwanted: Collection[WeightUse]) -> None:
        for weight in self.weights:
            weight.uses = [use for use in weight.uses if use not in unwanted]
        self.weights = [weight for weight in self.weights if weight.uses]

    def uses(self, route: Route | None = None) -> list[tuple[Weight, WeightUse]]:
        return [(w, use) for w in self.weights for use in w.uses if route in (None, use.route)]
