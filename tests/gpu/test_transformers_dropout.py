"""Training with attention dropout, beside "eager" in float64 that is given the same draws."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from tests.gpu import transformers_support as support  # noqa: E402
from tests.gpu.dropout import factors  # noqa: E402
from tests.gpu.torch_support import DEVICE, randn  # noqa: E402

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("gpt2", {}), ("bert", {}), ("t5", {}), ("gpt_oss", {"attention_dropout": 0.1})],
    ids=["gpt2", "bert", "t5", "sinks"],
)
def test_a_model_trains_with_its_attention_dropout(model_type, changes, seeds, monkeypatch):
    def dropout(x, p=0.5, training=True, inplace=False):
        """Only attention's weights have four dimensions. The other dropouts would draw apart."""
        if x.ndim != 4 or not training:
            return x
        return x * factors(int(seeds.pop(0)), p, x.shape, DEVICE).to(x.dtype)

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    mine, eager = (model.train() for model in support.pair(model_type, **changes))
    batch = {"input_ids": support.tokens()}
    if mine.config.is_encoder_decoder:
        batch["decoder_input_ids"] = support.tokens()
    found = support.results(mine, batch)
    assert len({int(each) for each in seeds}) == len(seeds) > 1
    support.assert_same(found, support.results(eager.double(), batch))
    assert not seeds


def test_gradient_checkpointing_changes_no_gradient():
    model, batch = support.pair("gpt2")[0].train(), {"input_ids": support.tokens()}
    expected = support.results(model, batch)
    model.gradient_checkpointing_enable()
    support.assert_same(support.results(model, batch), expected)


def test_a_layer_drops_nothing_outside_training(seeds):
    import kcd.transformers  # noqa: F401

    attention, layer = transformers.AttentionInterface()["kcd"], torch.nn.Module()
    for training in (False, True):
        attention(layer.train(training), *randn(3, 1, 2, 40, 16), None, dropout=0.5)
        assert len(seeds) == training
