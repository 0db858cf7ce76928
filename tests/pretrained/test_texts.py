"""The file behind `--data`."""

import gzip
import json

import pytest

import fxq
from checkpoints import WORDS, lines, tokenizer
from fxq.pretrained.texts import Texts

FILES = {
    "data.txt": lines(),
    "data.jsonl": [json.dumps({"id": 1, "text": line}, ensure_ascii=False) for line in lines()],
    "chats": [json.dumps({"messages": [{"role": "user", "content": line}]}) for line in lines()],
}


def rows_in(path, content, tokens=4096, positions=None):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    batches, _ = Texts(path, tokens).batches(tokenizer(), positions, 2048)
    return [row for batch in batches for row in batch["input_ids"].tolist()]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "start, between, end", [("\ufeff", "\r\n", "\r\n"), ("\n \n", "\n\n\t\n", "\n\n")]
)
def test_a_file_as_people_save_it_gives_the_same(name, start, between, end, tmp_path):
    clean = rows_in(tmp_path / name, "\n".join(FILES[name]))
    assert rows_in(tmp_path / name, start + between.join(FILES[name]) + end) == clean


@pytest.mark.parametrize("name, lead", [("data.jsonl", [1]), ("chats", [1, 2])])
def test_each_record_is_a_row(name, lead, tmp_path):
    want = [lead + [WORDS.index(word) for word in line.split()] for line in lines()]
    assert sorted(rows_in(tmp_path / name, "\n".join(FILES[name]))) == sorted(want)


def test_tokens_are_from_all_over_in_rows_that_the_model_takes(tmp_path):
    rows = rows_in(tmp_path / "data", "".join(f"w{i} " * 4000 for i in range(100)), 20_000, 100)
    assert sum(map(len, rows)) == 20_000 and {(row[0], len(row)) for row in rows} == {(1, 100)}
    assert min(row[1] for row in rows) < 40 and max(row[1] for row in rows) > 60


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", " \r\n\n", "is empty"),
        ("a.jsonl", '{"text": ""}\n{"text": null}', "is empty"),
        ("a.txt", "w1 é".encode("utf-16"), "not UTF-8"),
        ("a.txt", "w1 é".encode("latin-1"), "not UTF-8"),
        ("a.gz", gzip.compress(b"w1", mtime=0), "not UTF-8"),
        ("a.jsonl", '{"text": "w1"}\n\n{"text": "w2', "Line 3 .* not one whole"),
        ("a.jsonl", '{"prompt": "w1"}', r"Line 1 .* but \['prompt'\]"),
        ("a.txt", '[{"text": "w1"}]', "one object on each line"),
        ("a.jsonl", '{"messages": ["w1"]}', "role"),
    ],
)
def test_a_bad_file_names_its_fault(name, content, message, tmp_path):
    with pytest.raises(fxq.CalibrationError, match=message):
        rows_in(tmp_path / name, content)


def test_spare_tokens_are_other_ones(tmp_path):
    (path := tmp_path / "data.jsonl").write_text("\n".join(FILES["data.jsonl"]), "utf-8")
    parts = Texts(path, 260, 130).batches(tokenizer(), None, 2048)
    used, spare = ({(*row,) for b in part for row in b["input_ids"].tolist()} for part in parts)
    assert (len(used), len(spare), len(used | spare)) == (20, 10, 30)
