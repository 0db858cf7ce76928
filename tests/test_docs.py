"""Runs each page's Python samples in order, and follows its links."""

import re
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
import transformers
from torch import nn

import fxq
from helpers import batch, conv, linear, norm

pytestmark = pytest.mark.xdist_group("transformers")

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def samples_of(page):
    """Each is padded with blank lines, so that an error points to its place in the page."""
    text = page.read_text()
    found = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in found]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.unit = nn.Sequential(conv(), nn.ReLU())
        self.layer4, self.fc = nn.Sequential(conv(), norm(), nn.ReLU()), linear(4)

    def forward(self, x):
        return self.fc(self.layer4(self.unit(x)).mean((2, 3)))


class Mine(nn.Module):
    from_float = from_observed = None


def what_the_reader_has():
    modules = {m.__name__: m for m in (fxq, onnxruntime, torch, transformers)}
    model, example = Net().eval(), batch()
    own = dict.fromkeys(("Mine", "ObservedMine", "QuantizedMine", "MyDense"), Mine)
    data = {"model": model, "build_model": Net, "example": example, "batches": [example]}
    return {**modules, **own, **data, "nn": nn, "lower": lambda unit: unit}


@pytest.fixture
def _no_downloads(monkeypatch):
    def language_model(name, dtype):
        if Path(name).exists():
            return transformers.LlamaForCausalLM.from_pretrained(name, dtype=dtype)
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
        config = transformers.LlamaConfig(vocab_size=32, num_attention_heads=2, **sizes)
        return transformers.LlamaForCausalLM(config).to(dtype).eval()

    def tokenizer(text, return_tensors, **limits):
        return {"input_ids": torch.randint(3, 32, (1, 5))}

    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create(name))
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", language_model)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: tokenizer)
    yield
    fxq.register_adapter(Mine, None)


@pytest.mark.usefixtures("_no_downloads")
@pytest.mark.parametrize("page", list(filter(samples_of, PAGES)), ids=lambda page: page.name)
@pytest.mark.slow
def test_the_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {} if page.name == "README.md" else what_the_reader_has()
    for sample in samples_of(page):
        exec(compile(sample, page, "exec"), names)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (name, anchor)
