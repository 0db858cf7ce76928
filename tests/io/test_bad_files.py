"""A file that is damaged, foreign or hostile gives a FileError, and runs no code."""

import copy
import hashlib
import json
import os
import random
import sys
import warnings

import pytest
import safetensors.torch
import torch

import fxq
from fxq.io import container
from helpers import assert_same, batch, small_cnn
from shippable import CASES


def parts_of(path):
    with safetensors.safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["fxq.description"])
    return description, {k: v.clone() for k, v in safetensors.torch.load_file(path).items()}


def forge(path, description, tensors, version="1"):
    """Writes a file with a valid checksum, by the rules of docs/files.md alone."""
    text = description if isinstance(description, str) else json.dumps(description)
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        shape = ",".join(map(str, tensor.shape))
        digest.update(f"\n{name} {str(tensor.dtype)[6:]} {shape}\n".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    metadata = {"fxq.format": version, "fxq.description": text, "fxq.sha256": digest.hexdigest()}
    safetensors.torch.save_file(tensors, path, metadata)


@pytest.fixture
def path(tmp_path):
    fxq.save(fxq.quantize(small_cnn(), [batch()]), tmp_path / "model")
    return tmp_path / "model"


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:5], "is truncated"),
        (lambda data: data[:500], "is truncated: it ends inside its header"),
        (lambda data: data[:-1], r"is truncated: it has [\d,]+ of [\d,]+ bytes"),
        (lambda data: data + b"more", "is corrupted"),
        (lambda data: flipped(data, len(data) - 9), "checksum does not match"),
        (lambda data: data.replace(b"Int8Conv", b"Int8Vonc"), "checksum does not match"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "not a safetensors file"),
        (lambda data: (65 << 20).to_bytes(8, "little") + data[8:], "the limit is 67,108,864"),
    ],
)
def test_damage_is_named(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(fxq.FileError, match=f"model' .*{message}"):
        fxq.load(path, small_cnn())


@pytest.mark.parametrize(
    "write, message",
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: torch.save(small_cnn().state_dict(), path), "torch.save"),
        (lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path), "did not write it"),
        (lambda path: forge(path, *parts_of(path), "3"), "format 3.*up to 2. Upgrade"),
        (lambda path: forge(path, "[" * 100_000, {}), "malformed"),
    ],
)
def test_other_files_are_named(path, write, message):
    write(path)
    with pytest.raises(fxq.FileError, match=message):
        fxq.load(path, small_cnn())


def test_the_documented_checksum_is_the_real_one(path):
    x = batch()
    want = fxq.load(path, small_cnn())(x)
    forge(path, *parts_of(path))
    assert_same(fxq.load(path, small_cnn())(x), want)


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    def fill_the_disk(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before, other = path.read_bytes(), fxq.quantize(small_cnn(), [batch()])
    with monkeypatch.context() as patch, pytest.raises(fxq.FileError, match="No space left"):
        patch.setattr(safetensors.torch, "save_file", fill_the_disk)
        fxq.save(other, path)
    with monkeypatch.context() as patch, pytest.raises(fxq.FileError, match="the limit is 100"):
        patch.setattr(container, "MAX_HEADER", 100)
        fxq.save(other, path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
    for bad, message in ((path.parent, "is a folder"), (path.parent / "a/b", "does not exist")):
        with pytest.raises(fxq.FileError, match=message):
            fxq.save(other, bad)


def test_saving_keeps_links_and_permissions(path):
    (link := path.with_name("link")).symlink_to(path)
    path.chmod(0o640)
    before = path.read_bytes()
    fxq.save(fxq.quantize(small_cnn(), [batch()]), link)
    assert link.is_symlink() and path.read_bytes() != before
    assert path.stat().st_mode & 0o777 == 0o640


X = {"node": "input_1"}
CODE = "__import__('os').environ.update(FXQ_RAN='1')"


def call(target, *args, op="call_function", name="extra", **kwargs):
    return {"name": name, "op": op, "target": target, "args": list(args), "kwargs": kwargs}


@pytest.mark.parametrize(
    "node",
    [
        *(call(name, CODE) for name in ("builtins.eval", "builtins.exec", "os.system", "eval")),
        *(call(name, X, "f") for name in ("torch.load", "torch.save", "torch.from_file")),
        call("torch.ops.aten.from_file.default", "f"),
        call("torch.ops.load_library", "f"),
        call("model:os.system", "true"),
        call("operator.attrgetter", "__class__"),
        call("builtins.getattr", X, "__class__"),
        call("builtins.getattr", X, "apply_"),
        call("builtins.getattr", X, X),
        call("apply_", X, X, op="call_method"),
        call(f"sin(); {CODE}; input_1.cos", X, op="call_method"),
        call("torch.sin", X, name=f"{CODE}; y"),
        call("torch.sin", X, **{f"out={CODE}, input": None}),
        call(f'0"); {CODE}; getattr(self, "0', X, op="call_module"),
        call("forward", X, op="call_module"),
        call("__class__.__init__", op="get_attr"),
        call("0.forward", op="get_attr"),
        call(f"y={CODE}", op="placeholder"),
        call("torch.sin", {"dtype": "load"}),
        call("builtins.len", {"dict": [[X, 1]]}),
        {**call("y", op="placeholder"), "type": CODE},
    ],
    ids=lambda node: node["target"][:24],
)
def test_a_graph_cannot_bring_code(path, node):
    description, tensors = parts_of(path)
    nodes = description["modules"][-1]["graph"]["nodes"]
    assert nodes[0]["name"] == X["node"]
    nodes.insert(1, node)
    forge(path, description, tensors)
    with pytest.raises(fxq.FileError):
        fxq.load(path, small_cnn())(batch())
    assert "FXQ_RAN" not in os.environ


def test_a_node_cannot_take_the_place_of_the_module(path):
    """Each call of a child would then be a call of that tensor's method of the same name."""
    description, tensors = parts_of(path)
    description["modules"][-1]["graph"]["nodes"].insert(1, call("torch.relu", X, name="self"))
    forge(path, description, tensors)
    with pytest.raises(fxq.FileError, match="'self' cannot name a node"):
        fxq.load(path, small_cnn())


def test_text_in_a_graph_stays_text(path):
    description, tensors = parts_of(path)
    texts = [f"{quote}+str({CODE})+{quote}" for quote in ("'", '"', "\\'", "\n")]
    output = description["modules"][-1]["graph"]["nodes"][-1]
    output["args"] = [{"dict": [[text, text] for text in texts]}]
    forge(path, description, tensors)
    assert fxq.load(path, small_cnn())(batch()) == {text: text for text in texts}
    assert "FXQ_RAN" not in os.environ


@pytest.mark.parametrize("name", ["forward", "__class__", "_modules", "_fxq_state", "a.b"])
def test_a_file_cannot_set_what_makes_a_module_work(path, name):
    description, tensors = parts_of(path)
    description["modules"][-1].setdefault("settings", {})[name] = 1
    forge(path, description, tensors)
    with pytest.raises(fxq.FileError, match="malformed"):
        fxq.load(path, small_cnn())


def test_damaged_bytes_are_refused_or_change_nothing(path):
    data, rng, model, x = path.read_bytes(), random.Random(0), small_cnn(), batch()
    want, refused = fxq.load(path, model)(x), 0
    for _ in range(400):
        at, length = rng.randrange(len(data)), rng.choice([1, 1, 2, 8, 64])
        patch = rng.choice([rng.randbytes(length), bytes(length), b"", b"9" * (length + 1)])
        path.write_bytes(data[:at] + patch + data[at + length :])
        try:
            assert_same(fxq.load(path, model)(x), want)
        except fxq.FileError:
            refused += 1
    assert refused > 350


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def spoiled(description, rng):
    description = copy.deepcopy(description)
    places = list(places_in(description[rng.choice(["modules"] * 8 + list(description))]))
    (holder, key), (source, source_key) = rng.choice(places), rng.choice(places)
    odd = [None, -1, 0, 2**70, 1.5, True, "", CODE, f'"+{CODE}+"', [], {}, [[]], {"node": CODE}]
    action = rng.randrange(4)
    if action == 0:
        del holder[key]
    elif action == 1 and isinstance(holder, dict):
        holder[rng.choice([CODE, "forward", "training", str(source_key)])] = holder.pop(key)
    else:
        holder[key] = rng.choice([copy.deepcopy(source[source_key]), rng.choice(odd)])
    return description


@pytest.mark.parametrize("name", ["static", "partly_traced", "standalone", "4_bits"])
@pytest.mark.slow
def test_a_spoiled_description_with_a_valid_checksum_is_refused_or_harmless(name, tmp_path):
    case, rng, path = CASES[name], random.Random(0), tmp_path / "model"
    fxq.save(case.quantized(), path)
    (description, tensors), model, x = parts_of(path), case.build(), case.data(size=2)
    rounds, outcomes = int(os.environ.get("FXQ_FUZZ_ROUNDS", 120)), set()
    for _ in range(rounds):
        forge(path, spoiled(description, rng), tensors)
        with warnings.catch_warnings(action="ignore"):
            try:
                loaded = fxq.load(path, model)
            except fxq.FileError:
                outcomes.add("refused")
                continue
            try:
                loaded(x)
                outcomes.add("ran")
            except Exception:  # the ops check their own arguments, and must not crash
                outcomes.add("raised")
    assert outcomes >= {"refused", "ran"} and "FXQ_RAN" not in os.environ


def test_loading_imports_nothing_that_the_file_names(path):
    description, tensors = parts_of(path)
    description["modules"][-1]["graph"]["nodes"].insert(1, call("this.s"))
    forge(path, description, tensors)
    with pytest.raises(fxq.FileError, match="'this.s', which is not on fxq's allow-list"):
        fxq.load(path, small_cnn())
    assert "this" not in sys.modules
