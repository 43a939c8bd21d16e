from tests.bundle.model import check_runs_from_its_bundle


def test_a_model_with_flex_attention_trains_from_its_bundle_alone(kcd, short_dir):
    contents = check_runs_from_its_bundle("cuda", short_dir)
    for kind in ("attention with", "attention's backward pass", "the program"):
        assert kind in contents
