"""Each model type of transformers that can be built small matches eager, or is refused at load.

The types in transformers_served.txt must match: they may be neither refused nor skipped. So the
sweep has a floor however it is spread over processes.
"""

import inspect
import re
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")

from tests.gpu import small_models
from tests.gpu import transformers_support as support
from tests.gpu.torch_support import DEVICE

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.filterwarnings("ignore")

SERVED = {}
for line in Path(__file__).with_name("transformers_served.txt").read_text().splitlines():
    if not line.startswith("#"):
        SERVED[line.split()[0]] = set(line.split()[1:])
# What kcd says where it cannot keep to cu_seq_lens.
REFUSED_LENGTHS = "drops cu_seq_lens|do not describe this call|keys from the whole row"


class NoReference(Exception):
    """Eager itself cannot run the model so."""


def reference(function, *args):
    try:
        expected = function(*args)
    except Exception as error:
        raise NoReference from error
    if any(each.isnan().any() for each in expected.values()):
        raise NoReference
    return expected


def is_text(inputs):
    return inputs.keys() <= {"input_ids", "decoder_input_ids"}


def plain(mine, eager, inputs):
    if is_text(inputs):
        raise NoReference
    support.assert_same(support.results(mine, inputs), reference(support.results, eager, inputs))


def padded(mine, eager, inputs):
    if "input_ids" not in inputs:
        raise NoReference
    real = support.padding()
    inputs = inputs | {"attention_mask": real.long()}
    if "decoder_attention_mask" in inspect.signature(eager.forward).parameters:
        inputs["decoder_attention_mask"] = real.long()
    expected = reference(support.results, eager, inputs, real)
    support.assert_same(support.results(mine, inputs, real), expected)


def one_row(eager, inputs):
    if not is_text(inputs):
        raise NoReference
    row = {name: each[:1] for name, each in inputs.items()}
    # Without a mask, Moshi under eager lets a token see those after it.
    if eager.config.model_type == "moshi":
        row["attention_mask"] = torch.ones_like(row["input_ids"])
    return row


def positions(mine, eager, inputs):
    """kcd must give with the model's default cache what eager gives with none."""
    row = one_row(eager, inputs) | {"position_ids": support.positions()}
    expected = reference(support.results, eager, row | {"use_cache": False})
    support.assert_same(support.results(mine, row), expected)


def lengths(mine, eager, inputs):
    row = one_row(eager, inputs) | support.lengths()
    with support.eager_with_documents(in_masks=not eager.config.is_encoder_decoder):
        expected = reference(support.results, eager, row)
    with support.calls() as calls:
        found = support.results(mine, row)
    assert any("cu_seq_lens_q" in each for each in calls), "the lengths never reached kcd"
    support.assert_same(found, expected)


def generation(cache):
    def check(mine, eager, inputs):
        if not is_text(inputs) or not eager.can_generate():
            raise NoReference
        prompt = {"input_ids": inputs["input_ids"][:2], "attention_mask": support.padding()[:2]}
        expected = reference(support.generated, eager, prompt, cache)
        support.assert_same(support.generated(mine, prompt, cache), expected)

    return check


CHECKS = {"plain": plain, "padded": padded, "positions": positions, "lengths": lengths}
CHECKS |= {"dynamic": generation("dynamic"), "static": generation("static")}


def test_the_floor_is_high():
    present = [SERVED[name] for name in small_models.model_types() if name in SERVED]
    floors = {"plain": 45, "padded": 235, "positions": 225, "lengths": 205, "static": 175}
    assert len(present) >= 280
    for name, floor in floors.items():
        assert sum(name in checks for checks in present) >= floor, name


@pytest.mark.parametrize("model_type", small_models.model_types())
def test_a_model_matches_eager_or_is_refused_at_load(
    model_type, requests, package, record_property
):
    import kcd.transformers  # noqa: F401

    def load(config):
        with torch.device("meta"):
            small_models.build(config, "kcd")

    try:
        config, eager, inputs = small_models.working(model_type, load)
    except (package.Error, small_models.Unbuildable) as error:
        assert model_type not in SERVED, error
        if isinstance(error, small_models.Unbuildable):
            pytest.skip(str(error)[:200])
        assert re.match('kcd cannot serve .*attn_implementation="eager"', str(error))
        record_property("outcome", f"refused {error}")
        return

    models = small_models.build(config, "kcd").to(DEVICE), eager.to(DEVICE)
    inputs = {name: each.to(DEVICE) for name, each in inputs.items()}
    matched = []
    for name, check in CHECKS.items():
        # Where eager fails on a GPU, an index out of range may end all later work in the process.
        if DEVICE == "cuda" and name not in SERVED.get(model_type, CHECKS):
            continue
        try:
            with support.exact_floats(), support.calls() as calls:
                check(*models, inputs)
            assert calls, "kcd never ran"
            matched.append(name)
        except NoReference:
            if name in SERVED.get(model_type, ()):
                raise
        except package.Error as error:
            if check is not lengths or not re.search(REFUSED_LENGTHS, str(error)):
                raise
    record_property("outcome", "compared " + " ".join(matched))
    assert matched and SERVED.get(model_type, set()) <= set(matched)
