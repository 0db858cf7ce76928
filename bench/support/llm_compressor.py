"""Runs llm-compressor's GPTQ, in an interpreter of its own since it pins other libraries.

Its arguments are the source, the output, a file of token ids, the group size and the symmetry.
"""

import sys
import time
from typing import Any

import torch
import transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier


def main(source: str, output: str, tokens: str, group_size: str, symmetric: str) -> None:
    rows: Any = [{"input_ids": ids} for ids in torch.load(tokens)]
    weights = {"num_bits": 4, "group_size": int(group_size), "symmetric": symmetric == "True"}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    _ = transformers.LlamaForCausalLM  # importing it is not to be timed
    dtype = "auto" if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32  # the faster
    start = time.perf_counter()
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    recipe = GPTQModifier(ignore=["lm_head"], config_groups=groups)
    loader = torch.utils.data.DataLoader(rows)
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=loader,
        recipe=recipe,
        num_calibration_samples=len(rows),
    )
    model.save_pretrained(output, save_compressed=True)
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
