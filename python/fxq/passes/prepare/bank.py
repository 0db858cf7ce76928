"""Finds the quantizers of a training model's weights, and joins them in a bank."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from fxq.capture.weight_log import Uses
from fxq.ir.weights import Route, WeightUse
from fxq.nn.qat import FakeQuantizeWeight
from fxq.nn.weight_bank import Member, WeightBank, end_forward, start_forward
from fxq.paths import fetch, join
from fxq.runtime.graph_module import graphs_in
from fxq.runtime.state import plan_of, whole_plan


def weight_quantizers(model: nn.Module) -> Iterator[tuple[str, WeightUse, FakeQuantizeWeight]]:
    """Each use of a stored weight, with that weight's path and its quantizer."""
    for path, graph in graphs_in(model):
        targets = {node.name: str(node.target) for node in graph.graph.nodes}
        for use in (step.weight for step in plan_of(graph).steps):
            if use and use.path:
                yield join(path, use.path), use, fetch(graph, targets[use.fake_quantizer])
    for _, use in whole_plan(model).weights.uses():
        if use.route is not Route.GRAPH:
            yield str(use.path), use, fetch(model, use.fake_quantizer)


def norms_after(model: nn.Module) -> dict[WeightUse, str]:
    """The path of the batch norm that convert will fold into each use, where there is one."""
    found = {}
    for path, graph in graphs_in(model):
        norms: Any = {node.name: node.args[2:3] for node in graph.graph.nodes}
        for use in filter(None, (step.weight for step in plan_of(graph).steps)):
            if (norm := norms[use.fake_quantizer][0]) is not None:
                found[use] = join(path, norm[0].target.rpartition(".")[0])
    return found


def note_other_uses(model: nn.Module, seen: dict[int, Uses]) -> None:
    """Code that reads a weight may write its `data` too, as a constraint on its norm does."""
    for path, _, quantizer in weight_quantizers(model):
        quantizer.may_be_early = not seen.get(id(fetch(model, path)), Uses()).is_read


def add_bank(model: nn.Module, blocks: list[nn.Module]) -> None:
    turns = {module: turn for turn, module in enumerate(model.modules())}
    homes = {module: number for number, block in enumerate(blocks) for module in block.modules()}
    members = []
    for path, _, quantizer in weight_quantizers(model):
        place, name = path.rpartition(".")[::2]
        if quantizer.follows_its_rule and quantizer.may_be_early and quantizer.adapter is None:
            members.append(
                Member(quantizer, owner := fetch(model, place), name, homes.get(owner, -1))
            )
    bank = WeightBank(sorted(members, key=lambda member: turns[member.owner]))
    for number, member in enumerate(bank.members):
        vars(member.quantizer).update(bank=bank, number=number)
    model.register_forward_pre_hook(partial(start_forward, bank))
    model.register_forward_hook(partial(end_forward, bank), always_call=True)
