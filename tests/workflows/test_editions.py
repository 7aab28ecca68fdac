"""What was begun with the first weights of builtin:photo goes on with them."""

from contextlib import contextmanager

import pytest
from PIL import Image

import pipeline
from pipeline.cli import main
from pipeline.networks import loading
from pipeline.workflows.train.recipe import pin_init
from tests.support import crop, photograph, png, results, with_noise

FIRST_DIGEST = "0bf64b454b7472ecb43ad0898f869048c71551a31797b14d93ea79ce0199dd78"


@contextmanager
def as_released():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(loading._BUILT_IN, "builtin:photo", "photo-1")
        yield


def test_the_first_weights_are_those_of_the_released_commit_and_the_plain_name_means_the_second():
    first, second, plain = (pipeline.load_prior(f"builtin:photo{each}").digest() for each in ("@1", "@2", ""))
    assert first == FIRST_DIGEST
    assert first != second == plain


def test_an_output_goes_on_with_the_weights_that_it_was_begun_with_and_says_so(inline, tmp_path, capsys):
    (tmp_path / "scans").mkdir()
    for name in "ab":
        Image.fromarray(with_noise(photograph(48, 64), 10)).save(tmp_path / "scans" / f"{name}.png")
    command = ["restore", f"input={tmp_path}/scans", f"output={tmp_path}/out"]
    with as_released():
        assert main([*command, "limit=1"]) == 0
    assert main(command) == 0
    assert "This output keeps builtin:photo@1, which it was started with" in capsys.readouterr().err
    rows = results(tmp_path / "out")
    assert {row["model"].partition("#")[2] for row in rows.values()} == {FIRST_DIGEST[:16]}
    assert main([*command, "model=builtin:photo@2"]) == 2


@pytest.mark.parametrize(
    ("keys", "uri"),
    [({}, "builtin:photo"), ({"size": 62}, "builtin:photo"), ({"network": {"preset": "patch"}}, "builtin:photo@1")],
)
def test_keys_that_describe_the_first_weights_choose_them(keys, uri):
    assert pin_init(pipeline.TrainConfig(input="a", name="a", init="builtin:photo", **keys)).uri == uri


@pytest.mark.slow
def test_a_training_run_goes_on_from_the_weights_that_it_was_begun_with_and_says_so(cluster, tmp_path, capsys):
    (tmp_path / "photos").mkdir()
    for index in range(4):
        (tmp_path / "photos" / f"{index}.png").write_bytes(png(crop(index, 64, 64)))
    keys = {"input": tmp_path / "photos", "checkpoints": tmp_path / "runs", "name": "editions", "init": "builtin:photo"}
    keys |= {"batch_size": 2, "workers": 1, "previews": False}
    with as_released():
        first = pipeline.train(pipeline.TrainConfig(**keys, steps=1))
    assert pipeline.train(pipeline.TrainConfig(**keys, steps=1)).run == first.run
    longer = pipeline.train(pipeline.TrainConfig(**keys, steps=2, run=first.run))
    assert capsys.readouterr().err.count("This run keeps builtin:photo@1, which it was started with") == 2
    assert (longer.resumed_from, pipeline.load_prior(longer.model).card.network.kind) == (1, "shrinkage")
    others = {"augment": {"scale": [0.5, 2]}, "size": 30}
    fresh = pipeline.train(pipeline.TrainConfig(**keys | {"name": "later"}, steps=1, **others))
    card, built_in = pipeline.load_prior(fresh.model).card, pipeline.load_prior("builtin:photo").card
    assert (card.network, card.noise, card.size) == (built_in.network, built_in.noise, (30, 30))
