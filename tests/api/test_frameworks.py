"""Prepared and converted models in the libraries that people train and save with."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from helpers import assert_same, batch, chain, conv, linear, norm, sqnr

pytestmark = pytest.mark.xdist_group("frameworks")
QAT = fxq.get_default_qat_qconfig_mapping()


def bert(**options):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return BertForSequenceClassification(
        BertConfig(vocab_size=50, num_hidden_layers=2, **sizes, **options)
    )


@pytest.mark.slow
def test_lightning_trains_resumes_and_validates(tmp_path):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = chain(conv(), norm(), nn.ReLU(), conv(), nn.ReLU(), nn.Flatten()).train()
            self.head = linear(256, 2)

        def forward(self, x):
            return self.head(self.body(x))

        def training_step(self, pair):
            return F.cross_entropy(self.head(self.body(pair[0])), pair[1])  # not through forward

        def validation_step(self, pair):
            self.log("loss", F.cross_entropy(self(pair[0]), pair[1]))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    def trainer(epochs):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", default_root_dir=tmp_path, **quiet
        )

    x = batch(size=64)
    data = torch.utils.data.DataLoader(
        list(zip(x, (x[:, 0].sum((1, 2)) > 0).long(), strict=True)), 16
    )
    (first := trainer(1)).fit(fxq.prepare_qat_fx(Classifier(), QAT, (x,)), data, data)
    prepared, checkpoint = fxq.prepare_qat_fx(Classifier(), QAT, (x,)), first.checkpoint_callback
    trainer(6).fit(prepared, data, data, ckpt_path=checkpoint.best_model_path)
    quantized = fxq.convert_fx(prepared)
    assert fxq.summary(quantized).int8_mac_fraction == 1
    assert sqnr(quantized(x), prepared.eval()(x)) > 30
    assert trainer(1).validate(quantized, data, verbose=False)[0]["loss"] < 0.3


@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True}, {"bf16": True}])
@pytest.mark.slow
def test_the_transformers_trainer_trains_resumes_and_evaluates(tmp_path, options):
    from transformers import Trainer, TrainingArguments

    ids = torch.randint(50, (32, 6))
    data = [{"input_ids": row, "labels": int(row[0] > 24)} for row in ids]

    def trainer(model, steps):
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, **options}
        arguments = TrainingArguments(tmp_path, max_steps=steps, save_steps=2, **quiet)
        return Trainer(model, arguments, train_dataset=data, eval_dataset=data)

    trainer(first := fxq.prepare_qat_fx(bert(), QAT, (ids,)), 2).train()
    resumed = trainer(prepared := fxq.prepare_qat_fx(bert(), QAT, (ids,)), 2)
    resumed._load_from_checkpoint(str(tmp_path / "checkpoint-2"))
    assert_same(prepared.state_dict(), first.state_dict())
    (training := trainer(prepared, 4)).train(resume_from_checkpoint=True)
    want = training.evaluate()["eval_loss"]
    quantized = fxq.convert_fx(prepared)
    assert fxq.summary(quantized).int8_mac_fraction == 1
    assert trainer(quantized, 1).evaluate()["eval_loss"] == pytest.approx(want, abs=0.01)


def test_timms_optimizer_factory_makes_the_groups_that_float_gets():
    import timm.optim

    model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2, num_classes=4)
    prepared = fxq.prepare_qat_fx(model, QAT, (torch.randn(2, 3, 32, 32),))

    def groups(each):
        names = {parameter: name for name, parameter in each.named_parameters()}
        made = timm.optim.create_optimizer_v2(each, "adamw", 1e-3, 0.05, layer_decay=0.75)
        return [
            {**group, "params": [names[p] for p in group["params"]]} for group in made.param_groups
        ]

    assert groups(prepared) == groups(model)


def test_a_sentence_transformer_encodes_and_refuses_to_save_noise(tmp_path):
    from sentence_transformers import SentenceTransformer
    from transformers import BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "sat", "dog", "ran"]
    BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path / "float")
    bert().bert.save_pretrained(tmp_path / "float")
    model, texts = (
        SentenceTransformer(str(tmp_path / "float"), device="cpu"),
        ["a cat sat", "dog ran"],
    )
    quantized = fxq.quantize(model, [(model.preprocess(texts),)], "dynamic")
    got = quantized.encode(texts, convert_to_tensor=True)
    assert 25 < sqnr(got, model.encode(texts, convert_to_tensor=True)) < 90
    with pytest.raises(fxq.FileError, match="fxq.save"):
        quantized.save(str(tmp_path / "int8"))
    assert not list((tmp_path / "int8").rglob("*.safetensors"))
    fxq.save(quantized, tmp_path / "file")
    assert_same(fxq.load(tmp_path / "file", model).encode(texts, convert_to_tensor=True), got)


def test_no_save_gives_a_checkpoint_that_reloads_as_noise(tmp_path):
    from accelerate import Accelerator

    model, ids = bert().eval(), torch.randint(50, (8, 6))
    quantized, grafted = fxq.quantize(model, [ids], "dynamic"), copy.deepcopy(model)
    grafted.classifier = fxq.quantize(model.classifier, [batch((32,))])
    with pytest.raises(fxq.FileError, match="random ones"):
        quantized.bert.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
    grafted.save_pretrained(tmp_path / "grafted")
    model.config.save_pretrained(tmp_path / "accelerate")
    Accelerator(cpu=True).save_model(quantized, tmp_path / "accelerate")
    for name in ("grafted", "accelerate"):
        with pytest.raises(RuntimeError, match="mismatch"):
            type(model).from_pretrained(tmp_path / name)


def test_load_restores_or_checks_the_configs(tmp_path):
    from transformers import MistralConfig, MistralForCausalLM

    def build(**options):
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 50, **heads}
        return MistralForCausalLM(MistralConfig(num_hidden_layers=1, **sizes, **options))

    quantized = fxq.quantize(build(sliding_window=4), [torch.randint(50, (4, 16))], "dynamic")
    quantized.generation_config.eos_token_id, quantized.config.id2label = (
        [3, 4],
        {0: "no", 1: "yes"},
    )
    fxq.save(quantized, path := tmp_path / "model")
    with pytest.raises(fxq.FileError, match="config.sliding_window=4096 here, and 4 in the file"):
        fxq.load(path, build())
    loaded = fxq.load(path, skeleton := build(sliding_window=4, attention_dropout=0.5))
    assert loaded.generation_config.eos_token_id == [3, 4] and loaded.config.id2label[1] == "yes"
    assert skeleton.generation_config.eos_token_id == 2
