"""The graph that a GraphModule shows to torch.export, which interprets it in place of a call.

That would miss any edit, and it passes keywords by position, whatever their names.
"""

from typing import Any

import torch
from torch import fx, nn

from fxq._torch import keywords_of_export


def graph_to_export(model: nn.Module, view: Any) -> fx.Graph | None:
    """One that only calls the model, or None if the view's own graph will do."""
    if not torch.compiler.is_exporting() or torch.compiler.is_dynamo_compiling():
        return None
    keywords = keywords_of_export(model)
    if keywords is None or not (keywords or view.failure()):
        return None

    def call(values: list[object]) -> object:
        count = len(values) - len(keywords)
        return model.forward(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

    graph = fx.Graph()
    graph.output(graph.call_function(call, (graph.placeholder("*values"),)))
    return graph
