"""llama.cpp as a peer, with its own quantizer. docs/performance.md says how to build it."""

import ctypes
import tempfile
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor

_CONTEXT = 2560
_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)


def _with_adjacent_pairs(weight: Tensor, heads: int) -> Tensor:
    """llama.cpp rotates neighbouring channels, where transformers rotates a head's halves."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _write_floats(model: Any, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(_CONTEXT)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, weight in model.named_parameters():
        count = heads.get(name.split(".")[-2])
        values = weight if count is None else _with_adjacent_pairs(weight, count)
        writer.add_tensor(names.get_name(name, (".weight",)) or name, values.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized(model: Any, kind: str) -> Any:
    """Loads a transformers Llama in llama.cpp, in a format such as "Q4_0"."""
    llama_cpp.llama_log_set(_SILENCE, None)
    llama_cpp.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        _write_floats(model, source := Path(folder, "float.gguf"))
        rounding, path = llama_cpp.llama_model_quantize_default_params(), Path(folder, "int.gguf")
        rounding.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(rounding)):
            raise RuntimeError(f"llama.cpp could not quantize to {kind}.")
        loading = llama_cpp.llama_model_default_params()
        return llama_cpp.llama_model_load_from_file(bytes(path), loading)


class Decoder:
    """Greedy decoding through the C interface, with as little Python as there can be."""

    def __init__(self, model: Any, flash_attention: bool) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_batch = _CONTEXT, _CONTEXT
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = int(flash_attention)
        self.context = llama_cpp.llama_init_from_model(model, options)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def logits_after(self, ids: list[int]) -> Any:
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        if llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError("llama.cpp could not decode.")
        logits = llama_cpp.llama_get_logits_ith(self.context, -1)
        return np.ctypeslib.as_array(logits, (self.vocabulary,))

    def forget(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
