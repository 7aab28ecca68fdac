import json
import os
import re
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest
import torch
from PIL import Image

import pipeline
from pipeline.cli import main
from pipeline.runtime.tracking import registry
from pipeline.runtime.tracking.runs import Tracking
from tests.support import crop, noisy_row, pixels, png, results, snapshot, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster", "inline")]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Shards of 30 and 10 rows, one of them broken, for two workers and a batch of 8."""
    folder = tmp_path_factory.mktemp("shards")
    rows = [
        {"image": {"bytes": png(crop(index)), "path": None}, "label": ["cat", "dog"][index % 2]} for index in range(40)
    ]
    rows[33]["image"]["bytes"] = rows[33]["image"]["bytes"][:100]
    write_rows(folder / "a.parquet", rows[:30])
    write_rows(folder / "b.parquet", rows[30:])
    course = {"steps": 8, "batch_size": 8, "workers": 2, "checkpoint_every": 2}
    return {"input": folder, "name": "pets", "network": {"preset": "tiny"}, "conditional": True, **course}


@pytest.fixture(scope="module")
def trained(cluster, settings):
    return pipeline.train(pipeline.TrainConfig(**settings, plugins=["tests.plugins.slow_previews"]))


def artifact(run_id, name, tmp_path):
    return Tracking().client.download_artifacts(run_id, name, str(tmp_path))


def test_two_workers_get_different_images_and_noise_and_end_with_equal_weights(trained, tmp_path):
    with open(artifact(trained.run_id, "workers.json", tmp_path)) as file:
        first, second = json.load(file)
    assert first["last_images"] != second["last_images"]
    assert first["last_noise"] != second["last_noise"]
    assert first["weights"] == second["weights"]


def test_an_unreadable_image_is_named_and_the_rest_is_trained_on(trained):
    assert [name for name, _ in trained.failures] == ["b.parquet#3"]
    assert trained.too_many_failed
    assert "b.parquet#3" in str(trained)


def test_mlflow_gets_the_config_the_digest_the_metrics_and_previews(trained, tmp_path):
    client = Tracking().client
    run = client.get_run(trained.run_id)
    assert run.info.status == "FINISHED"
    params = run.data.params
    assert (params["size"], params["sde.kind"], params["loss"], params["dataset.images"]) == (
        "16",
        "edm",
        "edm",
        "38",
    )
    assert len(params["dataset.digest"]) == 64
    datasets = {each.tags[0].value: each.dataset.digest for each in run.inputs.dataset_inputs}
    assert (datasets.keys(), datasets["training"]) == ({"training", "validation"}, params["dataset.digest"][:32])
    assert [point.step for point in client.get_metric_history(trained.run_id, "loss")] == list(range(1, 9))
    assert [point.step for point in client.get_metric_history(trained.run_id, "validation_error")] == [2, 4, 6, 8]
    assert run.data.metrics["images_per_second"] > 0
    assert 0 <= run.data.metrics["data_wait_share"] <= 1
    assert np.asarray(Image.open(artifact(trained.run_id, "previews/step-00000008.png", tmp_path))).std() > 0


def test_every_checkpoint_loads_from_its_run_and_the_last_is_the_champion(trained):
    digests = [registry.pin(f"runs:/{trained.run_id}/step-{step}").digest for step in (2, 4, 6, 8)]
    champion = registry.pin("models:/pets@champion")
    assert len(set(digests)) == 4
    assert (champion.uri, champion.digest) == ("models:/pets/1", digests[-1])
    assert champion.prior.card.classes == ("cat", "dog")
    assert registry.pin(f"runs:/{trained.run}/step-2").digest == digests[0]
    assert sorted(os.listdir(trained.checkpoints)) == ["run.json", "step-4", "step-6", "step-8"]


@pytest.mark.parametrize("model", ["models:/pets@best", "models:/pets/9", "models:/cats@champion", "runs:/{}/step-3"])
def test_an_unknown_version_is_refused_with_those_that_exist(trained, model):
    with pytest.raises(pipeline.Refused, match=r"pets@champion|step-2"):
        registry.pin(model.format(trained.run_id))


def test_running_it_again_finds_nothing_to_do(trained, settings):
    before = snapshot(trained.checkpoints)
    again = pipeline.train(pipeline.TrainConfig(**settings | {"workers": 1}))
    assert (again.model, again.run_id, again.resumed_from) == (trained.model, trained.run_id, 8)
    assert snapshot(trained.checkpoints) == before


def test_a_named_run_of_other_settings_is_refused(trained, settings):
    with pytest.raises(pipeline.Refused, match=r"learning_rate was 0\.01, and is now 0\.02"):
        pipeline.train(pipeline.TrainConfig(**settings, run=trained.run, learning_rate=0.02))


def copy_of(trained, tmp_path):
    """Its checkpoints, as a run that MLflow does not know yet."""
    folder = Path(shutil.copytree(trained.checkpoints, tmp_path / "copy"))
    (folder / "run.json").write_text((folder / "run.json").read_text().replace(trained.run_id, "0" * 32))
    return folder, {"checkpoints": tmp_path, "run": "copy", "name": "copies", "previews": False}


def assert_same_weights(model, other, atol):
    weights = [registry.pin(each).prior.network.state_dict() for each in (model, other)]
    torch.testing.assert_close(*weights, atol=atol, rtol=0)


def test_damaged_checkpoints_fall_back_and_one_worker_ends_with_the_weights_of_two(trained, settings, tmp_path, capsys):
    folder, copy = copy_of(trained, tmp_path)
    os.truncate(folder / "step-8" / "checkpoint.json", 20)
    os.truncate(folder / "step-6" / "state.safetensors", 1000)
    resumed = pipeline.train(pipeline.TrainConfig(**settings | copy | {"workers": 1}, micro_batch=3))
    assert resumed.resumed_from == 4
    assert (
        "state.safetensors is truncated or damaged. Going back to the checkpoint of step 4" in capsys.readouterr().err
    )
    # A step moves a weight by up to 1e-2, so other images or other noise would show.
    assert_same_weights(resumed.model, trained.model, atol=2e-4)


def test_a_run_with_no_whole_checkpoint_is_refused_and_left_as_it_is(trained, settings, tmp_path):
    folder, copy = copy_of(trained, tmp_path)
    for file in folder.glob("step-*/weights.safetensors"):
        os.truncate(file, 1000)
    before = snapshot(folder)
    with pytest.raises(pipeline.Refused, match=r"weights\.safetensors is truncated or damaged, and no earlier"):
        pipeline.train(pipeline.TrainConfig(**settings | copy))
    assert snapshot(folder) == before


def test_a_lost_worker_is_replaced_within_the_run_which_ends_as_an_unbroken_one(trained, settings, tmp_path, capsys):
    plugins = ["tests.plugins.lost_worker"]
    config = pipeline.TrainConfig(**settings | {"name": "lost"}, checkpoints=tmp_path, previews=False, plugins=plugins)
    survived = pipeline.train(config)
    assert "A worker was lost, or failed. Going on from step 4." in capsys.readouterr().err
    assert_same_weights(survived.model, trained.model, atol=0)
    assert [point.step for point in Tracking().client.get_metric_history(survived.run_id, "loss")] == list(range(1, 9))


def test_init_refuses_keys_and_classes_that_its_prior_does_not_have(trained, settings, tmp_path):
    with pytest.raises(pipeline.Refused, match="brings its own sde and size"):
        pipeline.train(pipeline.TrainConfig(**settings, init=trained.model, size=8, sde={"kind": "vp"}))
    file = write_rows(tmp_path / "a.parquet", [{"image": png(crop(0)), "label": "bird"}])
    with pytest.raises(pipeline.Refused, match='the class "bird"'):
        pipeline.train(pipeline.TrainConfig(input=file, name="birds", init=trained.model))


def test_nan_on_one_rank_stops_all_and_the_resumed_run_has_the_weights_of_one_with_previews(trained, settings):
    config = pipeline.TrainConfig(**settings | {"name": "broken"}, run="broken", previews=False)
    with pytest.raises(pipeline.Stopped, match=r"not finite by step 5.*checkpoint of step 4 stays"):
        pipeline.train(config.model_copy(update={"plugins": ("tests.plugins.nan_on_rank_one",)}))
    assert not Tracking().client.search_registered_models("name = 'broken'")
    Tracking().client.create_registered_model("broken")
    Tracking().client.create_model_version("broken", f"{trained.checkpoints}/step-8")
    Tracking().client.set_registered_model_alias("broken", "champion", "1")

    resumed = pipeline.train(config)
    assert (resumed.resumed_from, resumed.model, resumed.champion) == (4, "models:/broken/2", False)
    assert registry.pin(resumed.model).digest == registry.pin(trained.model).digest
    assert [point.step for point in Tracking().client.get_metric_history(resumed.run_id, "loss")] == list(range(1, 9))


def test_a_run_that_diverges_but_stays_finite_stops_and_gets_no_alias(settings, capsys):
    arguments = [f"input={settings['input']}", "name=diverged", "network.preset=tiny", "steps=30", "workers=1"]
    assert main(["train", *arguments, "batch_size=8", "learning_rate=1"]) == 1
    assert re.search(r"grown to \S+ times .* lower learning_rate than 1\.", capsys.readouterr().err)
    assert not Tracking().client.search_registered_models("name = 'diverged'")


def test_a_registered_prior_loads_through_pyfunc(trained):
    mlflow.set_tracking_uri(Tracking().uri)
    try:
        model = mlflow.pyfunc.load_model("models:/pets@champion")
    finally:
        mlflow.set_tracking_uri(None)
    noisy = crop(0)[None]
    expected = (registry.pin(trained.model).prior(torch.from_numpy(noisy) * 2 - 1, torch.tensor([0.2])) + 1) / 2
    np.testing.assert_allclose(model.predict({"noisy": noisy, "sigma": 0.1}), expected, atol=1e-5)
    assert model.predict({"id": [0, 1], "label": ["dog", "cat"]}).shape == (2, 3, 16, 16)


def test_an_exported_prior_is_the_registered_one_and_another_is_never_overwritten(trained, tmp_path, prior_folder):
    for _ in range(2):
        assert main(["export", "model=models:/pets@champion", f"output={tmp_path}"]) == 0
    assert main(["export", f"model={prior_folder}", f"output={tmp_path}"]) == 2
    assert pipeline.load_prior(tmp_path).digest() == registry.pin(trained.model).digest


def test_an_output_keeps_its_version_when_the_alias_moves(trained, tmp_path, capsys):
    client = Tracking().client
    client.create_registered_model("moving")
    for step in (2, 4):
        client.create_model_version("moving", f"{client.get_run(trained.run_id).info.artifact_uri}/step-{step}")
    arguments = ["sample", f"output={tmp_path}", "sampler.steps=2", "label=DOG", "guidance=2"]
    client.set_registered_model_alias("moving", "champion", "1")
    assert main([*arguments, "model=models:/moving@champion", "count=2"]) == 0
    first = results(tmp_path)
    client.set_registered_model_alias("moving", "champion", "2")
    assert main([*arguments, "model=models:/moving@champion", "count=3"]) == 0
    assert "has moved to models:/moving/2" in capsys.readouterr().err
    rows = results(tmp_path)
    assert {(row["model"], row["label"]) for row in rows.values()} == {("models:/moving/1", "dog")}
    assert rows == first | {2: rows[2]}
    assert main([*arguments, "model=models:/moving/2"]) == 2


@pytest.fixture(scope="module")
def cifar_run(cluster, real_data):
    config = pipeline.TrainConfig(
        input=real_data / "cifar10" / "train-*",
        name="cifar",
        network={"preset": "tiny"},
        sde={"kind": "edm"},
        steps=80,
        batch_size=16,
        micro_batch=4,
        workers=2,
        validation=real_data / "cifar10" / "test-*",
        checkpoint_every=10,
        previews=False,
    )
    return pipeline.train(config).run_id


def test_two_workers_train_on_cifar10_and_the_champion_samples_and_restores(cifar_run, tmp_path):
    run_id = cifar_run
    losses = [point.value for point in Tracking().client.get_metric_history(run_id, "loss")]
    assert np.mean(losses[-3:]) < 0.6 * losses[0]
    with open(artifact(run_id, "workers.json", tmp_path)) as file:
        first, second = json.load(file)
    assert [first[key] == second[key] for key in ("last_images", "last_noise", "weights")] == [False, False, True]

    model = "model=models:/cifar@champion"
    assert (
        main(["sample", model, f"output={tmp_path}/s", "count=2", "sampler.kind=euler_maruyama", "sampler.steps=30"])
        == 0
    )
    one, other = map(pixels, results(tmp_path / "s").values())
    assert one.shape == (3, 32, 32)
    assert np.abs(one - other).mean() > 5
    file = write_rows(tmp_path / "m.parquet", [noisy_row(index, index, (3, 32, 32)) for index in range(4)])
    restored = pipeline.restore(
        pipeline.RestoreConfig(input=file, output=tmp_path / "r", model="models:/cifar@champion")
    )
    assert restored.metrics["psnr"] > restored.metrics["measurement_psnr"] + 1


def test_evaluate_ranks_an_early_checkpoint_a_late_one_and_the_hubs_prior(cifar_run, real_data, hub_prior, tmp_path):
    common = {"input": real_data / "cifar10" / "test-*", "limit": 12, "workers": 1}
    Tracking().client.set_model_version_tag("cifar", "1", "evaluate.psnr", "of an earlier evaluation")
    early, late, hub = (
        pipeline.evaluate(pipeline.EvaluateConfig(model=model, output=tmp_path / str(index), **common)).metrics[
            "denoising_error"
        ]
        for index, model in enumerate(
            [f"runs:/{cifar_run}/step-10", "models:/cifar@champion", "hf://google/ddpm-cifar10-32"]
        )
    )
    assert early > late > hub
    tags = Tracking().client.get_model_version("cifar", "1").tags
    assert float(tags["evaluate.denoising_error"]) == late
    assert (tags["evaluate.images"], tags["evaluate.size"], tags.get("evaluate.psnr")) == ("12", "32", None)
    run = Tracking().client.get_run(tags["evaluate.run_id"])
    assert run.data.tags["scorepipe.model"] == "models:/cifar/1"
    assert Tracking().client.get_logged_model(run.inputs.model_inputs[0].model_id).params["uri"] == "models:/cifar/1"
    assert run.inputs.dataset_inputs[0].dataset.name.endswith("cifar10/test-*")


def test_promoting_a_checkpoint_registers_it_once(trained):
    config = pipeline.PromoteConfig(model=f"runs:/{trained.run}/step-2")
    first, again = pipeline.promote(config), pipeline.promote(config)
    assert (first.moved, again.moved, again.model, again.previous) == (True, False, first.model, trained.model)
    promoted = registry.pin("models:/pets@champion").digest
    pipeline.promote(pipeline.PromoteConfig(model=trained.model))
    assert promoted == registry.pin(config.model).digest


def test_a_dataset_that_is_mostly_unreadable_is_refused_before_training(tmp_path):
    file = write_rows(tmp_path / "a.parquet", [{"image": each} for each in (png(crop(0)), b"cut", b"short")])
    with pytest.raises(pipeline.Refused, match=r"2 images cannot be read, such as a\.parquet#1.*most of input"):
        pipeline.train(pipeline.TrainConfig(input=file, name="few"))


@pytest.mark.parametrize(("optimiser", "rate"), [("muon", 0.003), ("adam", 0.001)])
def test_training_further_has_a_tenth_of_the_rate(optimiser, rate):
    config = pipeline.TrainConfig(input="photos", name="mine", optimiser=optimiser)
    assert [config.rate(init) for init in (False, True)] == pytest.approx([rate, rate / 10])
