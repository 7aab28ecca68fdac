"""Scheduled retraining, and moving the champion by hand."""

import re

import pytest

import pipeline
from pipeline.cli import main
from pipeline.data.storage import lease
from pipeline.data.storage.location import Location
from pipeline.runtime.tracking import registry, versions
from pipeline.runtime.tracking.runs import Tracking
from tests.support import crop, png, snapshot

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


@pytest.fixture
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nightly")
    (folder / "photos").mkdir()
    add_photos(folder, range(60))
    return folder


def add_photos(folder, indices):
    for index in indices:
        (folder / "photos" / f"{index}.png").write_bytes(png(crop(index)))


def arguments(folder, *more):
    course = "name=nightly holdout=25% batch_size=8 workers=1 previews=false network.preset=tiny"
    return ["retrain", f"input={folder}/photos", f"checkpoints={folder}/checkpoints", *course.split(), *more]


def aliases():
    return {key: int(each) for key, each in Tracking().client.get_registered_model("nightly").aliases.items()}


def version(number):
    return versions.all_versions(Tracking().client, "nightly")[number - 1]


def test_a_holdout_that_leaves_too_little_is_refused(folder, capsys):
    assert main(arguments(folder, "holdout=0.0001")) == 2
    assert "60 images to train on and 0 to compare on" in capsys.readouterr().err
    assert main(arguments(folder, f"holdout={folder}/photos")) == 2
    assert "0 images to train on and 60 to compare on" in capsys.readouterr().err
    assert main(arguments(folder, "holdout=0,1")) == 2
    assert re.match("error: holdout .*0,1 does not exist", capsys.readouterr().err)
    assert main(arguments(folder, "holdout=10")) == 2
    assert "a fraction between 0 and 1" in capsys.readouterr().err


def the_first_version_becomes_the_champion(folder):
    assert main(arguments(folder, "steps=2", "size=12", "sde.kind=edm")) == 0
    assert aliases() == {"champion": 1}
    assert version(1).tags["scorepipe.decision"] == "first"


def a_better_challenger_is_promoted_though_its_job_dies_between_the_two_aliases(folder, monkeypatch):
    add_photos(folder, range(60, 80))
    client = type(Tracking().client)
    set_alias = client.set_registered_model_alias

    def dying(self, name, alias, number):
        set_alias(self, name, alias, number)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(client, "set_registered_model_alias", dying)
        assert main(arguments(folder, "steps=60")) == 1
    assert aliases() == {"champion": 2}


WORSE = ("steps=2", "learning_rate=0.02")


def the_next_job_finishes_that_promotion_and_keeps_its_own_worse_challenger_out(folder, capsys):
    capsys.readouterr()
    assert main(arguments(folder, *WORSE)) == 0
    out, err = capsys.readouterr()
    assert "left models:/nightly/2 undecided. It is now promoted: its denoising error is" in err
    assert "Rejected: its denoising error is" in out
    assert aliases() == {"champion": 2, "previous": 1}
    assert version(3).tags["scorepipe.decision"] == "rejected"
    assert Tracking().client.get_run(version(3).run_id).data.metrics["gain"] < 0
    assert [each.name for each in (folder / "checkpoints").glob("nightly-*")] == [version(3).tags["scorepipe.run"]]


def mlflow_has_the_decision_and_its_numbers():
    run = Tracking().client.get_run(version(2).run_id).data
    assert (run.tags["scorepipe.decision"], run.tags["scorepipe.against"]) == ("promoted", "models:/nightly/1")
    assert 0 < run.metrics["gain.low"] < run.metrics["gain"] < run.metrics["gain.high"]
    assert run.metrics["challenger.denoising_error"] < run.metrics["champion.denoising_error"]
    assert int(run.params["dataset.images"]) + run.metrics["held_out_images"] == 80
    card = registry.pin("models:/nightly/2").prior.card
    assert (card.size, card.sde.kind, card.provenance["init"]) == ((12, 12), "edm", "models:/nightly/1")


def a_challenger_starts_from_the_champions_weights():
    old, new, first = (registry.pin(f"models:/nightly/{number}").prior.network.stem.weight for number in (2, 3, 1))
    # Two steps of Adam move a weight by twice the rate at most, and the first two versions share their start.
    assert (new - old).abs().max() < 0.041
    assert ((new - first) * (old - first)).sum() > 0.5 * (old - first).square().sum()


def promote_moves_the_alias_to_a_version_and_back(capsys):
    assert main(["promote", "model=models:/nightly/3"]) == 0
    assert aliases() == {"champion": 3, "previous": 2}
    assert main(["promote", "model=models:/nightly/3"]) == 0
    assert "was already" in capsys.readouterr().out
    assert aliases() == {"champion": 3, "previous": 2}
    assert pipeline.promote(pipeline.PromoteConfig(model="models:/nightly@previous")).model == "models:/nightly/2"
    assert aliases() == {"champion": 2, "previous": 3}
    for unknown in ("models:/nightly/9", "hf://google/ddpm-cifar10-32", f"runs:/{version(1).run_id}/step-1"):
        assert main(["promote", f"model={unknown}"]) == 2
    assert aliases() == {"champion": 2, "previous": 3}


def unchanged_data_trains_nothing_whichever_version_is_champion(folder, capsys):
    assert main(["promote", f"model=runs:/{version(1).run_id}/step-2"]) == 0
    assert aliases() == {"champion": 1, "previous": 2}
    (folder / "photos" / "0.png").rename(folder / "photos" / "renamed.png")
    before = snapshot(folder / "checkpoints")
    assert main(arguments(folder, *WORSE, "workers=2")) == 0
    assert "Nothing to do" in capsys.readouterr().out
    assert snapshot(folder / "checkpoints") == before
    assert (len(versions.all_versions(Tracking().client, "nightly")), aliases()["champion"]) == (3, 1)


def without_recheck_an_image_is_read_only_once_its_time_has_changed(folder, capsys):
    nightly, photo = arguments(folder, *WORSE, "recheck=false"), folder / "photos" / "1.png"
    for reads in (True, False):
        assert main(nightly) == 0
        out, err = capsys.readouterr()
        assert ("Nothing to do" in out, "Checking images" in err) == (True, reads)
    photo.touch()
    assert main(nightly) == 0
    assert "Checking images" in capsys.readouterr().err


def test_a_run_that_overlaps_another_is_refused(folder, monkeypatch, capsys):
    monkeypatch.setattr(lease, "WAIT_SECONDS", 0.1)
    with lease.leased(Location.parse(f"{folder}/checkpoints/.retrain/nightly", ""), "name", print):
        assert main(arguments(folder, "steps=5")) == 2
    assert "name nightly is in use by a running job" in capsys.readouterr().err


def test_a_challenger_keeps_the_champions_size_of_patch_so_that_they_can_be_compared(folder, capsys):
    keys = "name=patches", "network.preset=patch", "patches=true", "steps=1"
    assert main(arguments(folder, *keys, "size=14")) == 0
    assert main(arguments(folder, *keys, "size=22")) == 0
    assert "The challenger keeps the size of models:/patches/1" in capsys.readouterr().err
    assert registry.pin("models:/patches/2").prior.card.size == (14, 14)


def test_one_models_life(folder, monkeypatch, capsys):
    """Each step begins where the one before ended."""
    the_first_version_becomes_the_champion(folder)
    a_better_challenger_is_promoted_though_its_job_dies_between_the_two_aliases(folder, monkeypatch)
    the_next_job_finishes_that_promotion_and_keeps_its_own_worse_challenger_out(folder, capsys)
    mlflow_has_the_decision_and_its_numbers()
    a_challenger_starts_from_the_champions_weights()
    promote_moves_the_alias_to_a_version_and_back(capsys)
    unchanged_data_trains_nothing_whichever_version_is_champion(folder, capsys)
    without_recheck_an_image_is_read_only_once_its_time_has_changed(folder, capsys)
