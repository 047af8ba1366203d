"""Padding is left out in Hugging Face models."""

import os

import pytest
import torch
from torch import nn

from tests.support.padded import assert_as_if_alone, loss_at, padded, sentences, watched

pytestmark = pytest.mark.slow  # importing the models takes seconds
SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}


def tiny(kind):
    import transformers as hf

    model = {
        "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=2)),
        "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES)),
        "classifier": lambda: hf.BertForSequenceClassification(hf.BertConfig(**SIZES, num_labels=8)),
        "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, num_key_value_heads=1)),
        "t5": lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=16, num_layers=2, num_heads=2, dropout_rate=0.0)
        ),
        "bart": lambda: hf.BartForConditionalGeneration(
            hf.BartConfig(
                vocab_size=20, d_model=8, encoder_layers=1, decoder_layers=2, encoder_attention_heads=2,
                decoder_attention_heads=2, encoder_ffn_dim=16, decoder_ffn_dim=16,
            )
        ),
    }[kind]()  # fmt: skip
    model.config.use_cache = False
    return model.eval()


def modelling(ids):
    positions = ((ids > 0).cumsum(1) - 1).clamp(min=0)
    return lambda m: loss_at(m(ids, attention_mask=(ids > 0).long(), position_ids=positions).logits, ids)


def by_default_positions(ids):
    return lambda m: loss_at(m(input_ids=ids, attention_mask=(ids > 0).long()).logits, ids)


@pytest.mark.parametrize(("length", "side"), [(8, "right"), (12, "left")])
@pytest.mark.parametrize("kind", ["gpt2", "bert", "llama"])
def test_a_batch_is_as_its_sentences_alone(kind, length, side):
    model, rows = tiny(kind), sentences(7, 3, 5, 4, 2, 6, 7, 3)
    report = watched(model, modelling(padded(rows, length, side)))
    alone = assert_as_if_alone(report, model, [modelling(row[None]) for row in rows])
    similar = {key: value for key, value in alone.scalars.items() if key.startswith("token_similarity/")}
    assert similar and similar == pytest.approx({key: report.scalars[key] for key in similar}, abs=1e-5)
    assert set(report.estimated) <= {"drift"} and any(key.startswith("attention_entropy/") for key in report.scalars)


def test_a_shared_position_embedding_counts_up_to_the_longest_sentence():
    model, rows = tiny("gpt2"), sentences(7, 3, 5)
    report = watched(model, by_default_positions(padded(rows, 12)))
    assert_as_if_alone(report, model, [by_default_positions(row[None]) for row in rows], but=("wpe",))
    assert report.tensors["act"]["transformer.wpe"].norm == pytest.approx(
        model.transformer.wpe.weight[:7].norm().item()
    )
    assert report.tensors["act_grad"]["transformer.wpe"].count == 7 * 8


def test_a_classifier_as_wide_as_the_batch_is_long_inside_a_model_that_takes_a_batch_encoding():
    import transformers

    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.scale = tiny("classifier"), nn.Linear(8, 8)

        def forward(self, batch):
            return self.scale(self.inner(**batch).logits).sin().sum()

    def classifying(ids):
        return lambda m: m(transformers.BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long()}))

    model, rows = Wrapper(), sentences(7, 3, 5)
    report = watched(model, classifying(padded(rows, 8)))
    # The pooler reads the first output of `bert` before that is returned, so the oracle sees no gradient for it.
    assert_as_if_alone(report, model, [classifying(row[None]) for row in rows], but=("position_embeddings", ".bert"))
    assert set(report.estimated) <= {"drift"}


def translating(a, b, masked=True):
    more = {"decoder_attention_mask": (b > 0).long()} if masked else {}
    return lambda m: loss_at(m(a, (a > 0).long(), decoder_input_ids=b, use_cache=False, **more).logits, b)


@pytest.mark.parametrize("reentrant", [None, True])
@pytest.mark.parametrize("length", [7, 9])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_and_a_decoder_each_have_their_mask(kind, length, reentrant):
    model, sources, targets = tiny(kind), sentences(7, 3, 5), sentences(2, 7, 6)
    if reentrant:
        model.gradient_checkpointing_enable({"use_reentrant": True})
        for module in model.modules():
            module.training = hasattr(module, "gradient_checkpointing") and not hasattr(module, "dropout")
    report = watched(model, translating(padded(sources), padded(targets, length)))
    alone = [translating(a[None], b[None]) for a, b in zip(sources, targets, strict=True)]
    assert_as_if_alone(report, model.eval(), alone, but=("relative_attention_bias", "embed_positions"))
    assert (
        ("relative_attention_bias" in report.estimated["act"]) if kind == "t5" else set(report.estimated) <= {"drift"}
    )


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_decoder_with_no_mask_counts_every_position_and_says_so(kind):
    model, sources, targets = tiny(kind), sentences(7, 3, 5), sentences(7, 7, 7)
    report = watched(model, translating(padded(sources), padded(targets), masked=False))
    alone = [translating(a[None], b[None]) for a, b in zip(sources, targets, strict=True)]
    assert_as_if_alone(report, model, alone, but=("relative_attention_bias", "embed_positions"))
    assert "lm_head" in report.estimated["act"]


@pytest.mark.skipif(not os.environ.get("TRACKDIAG_TEST_HUB"), reason="downloads distilgpt2")
def test_distilgpt2_gives_the_same_numbers_however_it_is_padded():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    texts = ["The cat sat.", "It was the best of times, it was the worst of times.", "Call me Ishmael, or do not."]
    rows = [torch.tensor(ids) for ids in tokenizer(texts)["input_ids"]]
    first, *others = [watched(model, modelling(padded(rows, *how))) for how in ((), (64,), (64, "left"))]
    for report in others:
        for signal in ("act", "act_grad"):
            for column in ("count", "norm", "std"):
                assert report.tensors[signal].column(column) == pytest.approx(
                    first.tensors[signal].column(column), 2e-3
                )
        measured = {key: value for key, value in first.scalars.items() if "/transformer.h." in key}
        for key, value in measured.items():  # rounding decides whether a gradient near zero counts as lost
            least = 1e-3 if key.startswith("underflow_share/") else 1e-12
            assert report.scalars[key] == pytest.approx(value, rel=1e-3, abs=least), key
