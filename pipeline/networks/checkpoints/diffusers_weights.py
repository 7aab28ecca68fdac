"""The weights files of a diffusers network: its variants, whole or in shards."""

import posixpath
import re

from torch import Tensor

from pipeline.errors import Refused
from pipeline.networks.checkpoints.hub import Folder, check_file_size
from pipeline.networks.checkpoints.state_dict import read_state_dict
from pipeline.networks.prior import read_json

STEM = "diffusion_pytorch_model"
# An index has its variant after "index", and in diffusers' deprecated layout where a whole file has it.
WEIGHTS_NAME = re.compile(
    rf"{STEM}(?!.*-\d{{5}}-of-\d{{5}})(?:\.(?P<variant>[\w.-]+?))??\.(?P<format>safetensors|bin)"
    r"(?P<index>\.index(?:\.(?P<index_variant>[\w.-]+))?\.json)?"
)
_BY_PRECISION = ("", "fp32", "fp16", "bf16")
_RAW = re.compile(r"(?<![a-z])non?[-_]?ema(?![a-z])", re.IGNORECASE)
_EMA = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)


def variant_of(name: str) -> str:
    found = WEIGHTS_NAME.fullmatch(posixpath.basename(name))
    return (found["variant"] or found["index_variant"] or "") if found else ""


def holds_ema(address: str) -> bool:
    """Whether a file's folder or variant says that it holds the moving average of the weights."""
    *_, folder, name = re.split("[/:]", address)
    return folder == "unet_ema" or _is_ema(variant_of(name))


def _is_ema(variant: str) -> bool:
    return bool(_EMA.search(variant)) and not _RAW.search(variant)


def choose_weights(folder: Folder, network: str) -> str:
    """The path of the best file or index in the subfolder `network`: the EMA if there is one, then the most precise."""
    names = [posixpath.join(network, name) for name in folder.names(network) if WEIGHTS_NAME.fullmatch(name)]
    if not names:
        first = posixpath.join(network, STEM)
        raise Refused(
            f"model {folder.source} has neither {first}.safetensors nor {first}.bin, whole, in shards or as a variant. "
            + folder.remedy("Copy the weights there, with their index if they are in shards.")
        )
    variants = set(map(variant_of, names))
    best = sorted(filter(_is_ema, variants))[:1] or [each for each in _BY_PRECISION if each in variants]
    if not best and len(variants) > 1:
        raise Refused(
            f"model {folder.source} has the variants {', '.join(sorted(variants))}, and none is the usual one. "
            f"Choose by giving its file, such as {folder.address(names[0])}."
        )
    variant = best[0] if best else variants.pop()

    def rank(name: str) -> tuple[bool, bool, bool]:
        # diffusers prefers an index to a whole file, but leaves an index behind when it removes the shards.
        sharded = name.endswith(".json")
        stale = sharded and not all(map(folder.has, _shards(folder, name)))
        return stale, ".safetensors" not in name, not sharded

    return min((name for name in names if variant_of(name) == variant), key=rank)


def read_weights(folder: Folder, name: str) -> dict[str, Tensor]:
    """Those of one file, or of the shards that an index names."""
    if not name.endswith(".json"):
        return read_state_dict(folder.read(name), folder.address(name))
    weights: dict[str, Tensor] = {}
    shards, size = _shards(folder, name), 0
    for shard in (each for each in shards if not folder.has(each)):
        raise Refused(f"model {folder.source} lacks the shard {shard}. {folder.remedy('Copy it again.')}")
    for shard, keys in shards.items():
        content = folder.read(shard)
        check_file_size(f"The sum of the shards of {folder.source}", size := size + len(content))
        held = read_state_dict(content, folder.address(shard))
        weights |= {key: held[key] for key in keys if key in held}
    return weights


def _shards(folder: Folder, index: str) -> dict[str, list[str]]:
    """The names of the weights in each shard."""
    places = read_json(folder.read(index), folder.address(index)).get("weight_map")
    beside = isinstance(places, dict) and all(re.fullmatch(r"\w[\w.-]*", str(each)) for each in places.values())
    if not (places and beside):
        raise Refused(f"{folder.address(index)} has no weight_map of files that lie beside it. Copy it again.")
    shards: dict[str, list[str]] = {}
    for key, shard in places.items():
        shards.setdefault(posixpath.join(posixpath.dirname(index), str(shard)), []).append(key)
    return shards
