"""Checkpoints, variants and shards, saved and loaded by diffusers itself."""

import json
import re
import shutil

import pytest
import torch

import pipeline
from pipeline.cli import main
from pipeline.errors import Refused
from pipeline.networks.loading import load_prior
from tests.networks.models import UNET, edit_json, normal
from tests.support import crop, noisy_row, png, results, write_rows

diffusers = pytest.importorskip("diffusers")
hub = pytest.importorskip("huggingface_hub")
training_utils = pytest.importorskip("diffusers.training_utils")

X, STEP = normal(1, 3, 8, 8), 300
SHARDED = {"max_shard_size": "30KB"}
INDEX = "diffusion_pytorch_model.safetensors.index.json"


def network(seed):
    torch.manual_seed(seed)
    return diffusers.UNet2DModel(**UNET)


def scheduler():
    return diffusers.DDPMScheduler(prediction_type="v_prediction", clip_sample=False)


def save_checkpoint(folder):
    """As the hook in diffusers' train_unconditional.py does."""
    raw, average = network(0), network(1)
    raw.save_pretrained(folder / "unet")
    ema = training_utils.EMAModel(average.parameters(), model_cls=type(raw), model_config=raw.config)
    ema.save_pretrained(folder / "unet_ema")
    return folder


@torch.no_grad()
def assert_same(source, folder, **options):
    unet = diffusers.UNet2DModel.from_pretrained(folder, low_cpu_mem_usage=False, **options).float()
    expected = scheduler().step(unet(X, STEP).sample, STEP, X).pred_original_sample
    signal = scheduler().alphas_cumprod[STEP, None]
    assert (load_prior(source)(X / signal.sqrt(), (1 / signal - 1).sqrt()) - expected).abs().max() < 1e-3


@pytest.mark.parametrize("place", ["checkpoint-5/scheduler", "checkpoint-5", "scheduler"])
def test_checkpoint_gives_its_ema_unless_the_raw_weights_are_named(tmp_path, place):
    checkpoint = save_checkpoint(tmp_path / "checkpoint-5")
    scheduler().save_pretrained(tmp_path / place)
    (tmp_path / "latest").symlink_to(checkpoint)
    for source in (checkpoint, checkpoint / "unet_ema", tmp_path / "latest"):
        assert_same(source, checkpoint / "unet_ema")
    assert_same(checkpoint / "unet", checkpoint / "unet")


def test_checkpoint_without_a_scheduler_loads_once_the_remedy_is_followed(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "run" / "checkpoint-5")
    scheduler().save_pretrained(tmp_path / "scheduler")
    with pytest.raises(Refused, match=r"no scheduler_config\.json") as refusal:
        load_prior(checkpoint)
    (checkpoint / "scheduler_config.json").write_text(re.search(r"\{.*\}", str(refusal.value))[0])
    followed = load_prior(checkpoint).digest()
    diffusers.DDPMScheduler().save_pretrained(checkpoint)
    assert load_prior(checkpoint).digest() == followed


def test_checkpoint_of_a_latent_pipeline_is_refused(tmp_path):
    scheduler().save_pretrained(tmp_path / "scheduler")
    (tmp_path / "model_index.json").write_text('{"vqvae": ["diffusers", "VQModel"]}')
    with pytest.raises(Refused, match="latent"):
        load_prior(save_checkpoint(tmp_path / "checkpoint-5"))


@pytest.mark.parametrize("variant", [None, "ema", "fp16", "bf16", "non_ema"])
@pytest.mark.parametrize("options", [{}, SHARDED, SHARDED | {"safe_serialization": False}], ids=str)
def test_each_variant_loads_whole_and_in_shards(tmp_path, variant, options):
    precision = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(variant, torch.float32)
    network(0).to(precision).save_pretrained(tmp_path / "unet", variant=variant, **options)
    network(0).to(precision).save_pretrained(tmp_path / "whole")
    scheduler().save_pretrained(tmp_path / "scheduler")
    assert (len(list((tmp_path / "unet").iterdir())) > 3) == bool(options)
    assert_same(tmp_path, tmp_path / "whole")


def test_ema_comes_before_plain_weights_and_those_before_the_rest_unless_a_file_is_named(tmp_path):
    scheduler().save_pretrained(tmp_path)
    for seed, variant in enumerate(["non_ema", "fp16", None, "ema"]):
        network(seed).save_pretrained(tmp_path, variant=variant)
        assert_same(tmp_path, tmp_path, variant=variant)
    assert_same(tmp_path / "diffusion_pytorch_model.fp16.safetensors", tmp_path, variant="fp16")


def test_choice_between_unknown_variants_is_left_to_the_user(tmp_path):
    scheduler().save_pretrained(tmp_path)
    for seed, variant in enumerate(["cats", "dogs"]):
        network(seed).save_pretrained(tmp_path, variant=variant, **SHARDED)
    with pytest.raises(Refused, match="variants cats, dogs") as refusal:
        load_prior(tmp_path)
    assert_same(str(refusal.value).rpartition("such as ")[2].removesuffix("."), tmp_path, variant="cats")


def test_later_save_counts_when_a_folder_was_saved_both_whole_and_in_shards(tmp_path):
    scheduler().save_pretrained(tmp_path)
    for seed, options in enumerate([{}, SHARDED, {}]):
        for folder in (tmp_path, tmp_path / str(seed)):
            network(seed).save_pretrained(folder, **options)
        assert_same(tmp_path, tmp_path / str(seed))


def test_missing_shard_and_shard_outside_the_folder_are_refused(tmp_path):
    scheduler().save_pretrained(tmp_path)
    network(0).save_pretrained(tmp_path, **SHARDED)
    next(tmp_path.glob("*-00002-of-*")).unlink()
    with pytest.raises(Refused, match="lacks the shard diffusion_pytorch_model-00002"):
        load_prior(tmp_path)
    edit_json(tmp_path / INDEX, weight_map={"conv_in.weight": "../other.safetensors"})
    with pytest.raises(Refused, match="lie beside it"):
        load_prior(tmp_path)


def test_checkpoint_variant_and_shards_load_from_a_repository(tmp_path, monkeypatch):
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    (refs := tmp_path / "models--owner--repo" / "refs").mkdir(parents=True)
    (refs / "main").write_text("a" * 40)
    root = refs.with_name("snapshots") / ("a" * 40)
    save_checkpoint(root / "checkpoint-5")
    scheduler().save_pretrained(root / "scheduler")
    network(2).save_pretrained(root / "unet", variant="ema", **SHARDED)
    network(3).save_pretrained(root / "unet", variant="fp16")
    assert_same("hf://owner/repo", root / "unet", variant="ema")
    assert_same("hf://owner/repo@main:checkpoint-5", root / "checkpoint-5" / "unet_ema")
    assert_same("hf://owner/repo:unet/diffusion_pytorch_model.fp16.safetensors", root / "unet", variant="fp16")


@pytest.fixture
def raw_only(tmp_path):
    """A checkpoint whose EMA is held back, so that it gives what the first release took from it."""
    checkpoint = save_checkpoint(tmp_path / "checkpoint-5")
    scheduler().save_pretrained(checkpoint / "scheduler")
    shutil.move(checkpoint / "unet_ema", tmp_path)
    return checkpoint


@pytest.mark.usefixtures("inline")
def test_output_that_was_begun_with_the_raw_weights_keeps_them_and_a_new_one_says_ema(tmp_path, raw_only, capsys):
    write_rows(tmp_path / "in.parquet", [noisy_row(name, shape=(3, 8, 8)) for name in "ab"])
    command = ["restore", f"input={tmp_path}/in.parquet", f"model={raw_only}", "solver.kind=dps", "solver.steps=2"]
    assert main([*command, f"output={tmp_path}/old", "limit=1"]) == 0
    raw = load_prior(raw_only).digest()
    shutil.move(tmp_path / "unet_ema", raw_only)
    assert main([*command, f"output={tmp_path}/old"]) == 0
    assert f"This output keeps {raw_only}/unet/" in capsys.readouterr().err
    assert [row["model"].partition("#")[2] for row in results(tmp_path / "old").values()] == [raw[:16]] * 2
    assert main([*command, f"output={tmp_path}/new"]) == 0
    assert f"EMA weights {raw_only}/unet_ema/" in capsys.readouterr().err
    pinned = json.loads((tmp_path / "new" / "_scorepipe.json").read_text())["model"]["digest"]
    assert raw != pinned == load_prior(raw_only / "unet_ema").digest()


@pytest.mark.slow
def test_run_that_was_begun_with_the_raw_weights_goes_on(cluster, tmp_path, raw_only):
    (tmp_path / "photos").mkdir()
    for index in range(4):
        (tmp_path / "photos" / f"{index}.png").write_bytes(png(crop(index, 8, 8)))
    keys = {"input": tmp_path / "photos", "checkpoints": tmp_path / "runs", "name": "raw", "init": str(raw_only)}
    keys |= {"batch_size": 2, "workers": 1, "previews": False}
    first = pipeline.train(pipeline.TrainConfig(**keys, steps=1))
    shutil.move(tmp_path / "unet_ema", raw_only)
    again = pipeline.train(pipeline.TrainConfig(**keys, steps=1))
    assert (again.run, again.resumed_from) == (first.run, 1)
