"""Finishes an exported graph, and writes it."""

import os
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common

MOST_BYTES = 2**31 - 2**24  # of a protobuf message, less room for the graph


def _strip(model: Any) -> None:
    """The exporter notes stack traces, which hold this machine's paths and much of the size."""
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
        for value in (*node.inputs, *node.outputs):
            if value is not None:
                value.metadata_props.clear()
    model.graph.metadata_props.clear()


def _pack_int4(model: Any) -> None:
    """Only 4-bit weights come in blocks. torch has no such dtype to export them as."""
    nodes = [node for node in model.graph.all_nodes() if node.op_type == "DequantizeLinear"]
    packed: dict[Any, Any] = {}
    for node in (node for node in nodes if node.attributes.get_int("block_size", 0)):
        for index in (0, 2):
            if (old := node.inputs[index]) not in packed:
                dtype = ir.DataType.INT4 if old.dtype == ir.DataType.INT8 else ir.DataType.UINT4
                values = ir.convenience.get_const_tensor(old).numpy().astype(dtype.numpy())  # type: ignore[union-attr]
                tensor = ir.Tensor(values, dtype, name=f"{old.name}_int4")
                packed[old] = ir.val(tensor.name, dtype, old.shape, const_value=tensor)
                model.graph.register_initializer(packed[old])
            node.replace_input_with(index, packed[old])
    ir.passes.common.RemoveUnusedNodesPass()(model)


def _hide_image_sizes(model: Any) -> None:
    """Passes each size that the graph reads, but for the batch, through a Max with zero.

    OpenVINO would otherwise read it from a conv's output of the same size. It then cannot fuse
    that conv's bias, and gives every channel the bias of the first.
    """
    has_conv = any(node.op_type in ("Conv", "ConvTranspose") for node in model.graph)
    for node in list(model.graph) if has_conv else ():
        if node.op_type == "Shape" and node.attributes.get_int("end", 0) != 1:
            size, readers = node.outputs[0], list(node.outputs[0].uses())
            zero = ir.node("Constant", [], {"value_int": 0}, name=f"{size.name}_zero")
            hidden = ir.node("Max", [size, zero.outputs[0]], name=f"{size.name}_hidden")
            for added in (zero, hidden):
                added.outputs[0].name = added.name
            model.graph.insert_after(node, [zero, hidden])
            for reader, index in readers:
                reader.replace_input_with(index, hidden.outputs[0])


def write(model: Any, draft: Path, path: str | os.PathLike[str]) -> None:
    """The weights of a model that is too large for one file go beside it, in `<name>.data`."""
    _strip(model)
    _pack_int4(model)
    _hide_image_sizes(model)
    if sum(value.const_value.nbytes for value in model.graph.initializers.values()) <= MOST_BYTES:
        return ir.save(model, draft, format="protobuf")
    target = Path(os.path.realpath(path))
    ir.save(model, draft, format="protobuf", external_data=(name := f"{target.name}.data"))
    draft.with_name(name).replace(target.with_name(name))
    return None
