"""Loading the built-in prior, and those in local files or on the Hugging Face Hub, without Ray or MLflow."""

import os
import posixpath
from contextlib import suppress
from pathlib import Path

from pipeline.errors import Refused
from pipeline.networks.checkpoints.adm import load_adm
from pipeline.networks.checkpoints.diffusers import CONFIG, CONFIGS, INDEX, SCHEDULERS, first_edition, load_diffusers
from pipeline.networks.checkpoints.diffusers_weights import WEIGHTS_NAME
from pipeline.networks.checkpoints.hub import Folder, hub_folder, hub_path
from pipeline.networks.prior import CARD, WEIGHTS, Prior

PHOTO = "builtin:photo"
FIRST_PHOTO = "builtin:photo@1"
_BUILT_IN = {PHOTO: "photo", FIRST_PHOTO: "photo-1", "builtin:photo@2": "photo"}
STATE_DICTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_DESCRIPTIONS = (CARD, INDEX, *CONFIGS, *SCHEDULERS)


def load_prior(source: str | Path) -> Prior:
    """The prior in our folder or diffusers', local or at `hf://owner/repo@revision`, or in an ADM state dict."""
    source = str(source)
    if source.lower().startswith("builtin:"):
        if (name := source.lower()) not in _BUILT_IN:
            raise Refused(f"model {source} is unknown. Those that are built in are {', '.join(_BUILT_IN)}.")
        return _load_folder(Folder(name, Path(__file__).with_name(_BUILT_IN[name])))
    if source.lower().startswith("hf://"):
        inside, name = posixpath.split(hub_path(source))
        if WEIGHTS_NAME.fullmatch(name):
            return load_diffusers(hub_folder(source, inside, _DESCRIPTIONS), name)
        return _load_folder(_folder(source))
    if source.startswith(("models:", "runs:")):
        raise Refused(f"model {source} is in MLflow, which this function does not reach. Use pipeline.load_prior.")
    path = Path(os.path.expanduser(source))
    if not os.path.exists(path):
        raise Refused(f"model {source} does not exist. Give a folder, hf://owner/repo or models:/name@alias.")
    if path.is_dir():
        return _load_folder(_folder(source))
    if WEIGHTS_NAME.fullmatch(path.name) and (folder := Folder(source, path.parent.resolve())).has(CONFIG):
        return load_diffusers(folder, path.name)
    if not path.is_file() or path.suffix.lower() not in STATE_DICTS:
        raise Refused(f"model {source} is not a state dict ({', '.join(STATE_DICTS)}). Give one, or a model's folder.")
    return load_adm(path)


def load_first_edition(source: str) -> tuple[str, Prior] | None:
    """The weights that the first release took from a diffusers folder, with their address, if they still load."""
    with suppress(Refused):
        return first_edition(_folder(source))
    return None


def _folder(source: str) -> Folder:
    if source.lower().startswith("hf://"):
        return hub_folder(source, hub_path(source), _DESCRIPTIONS)
    return Folder(source, Path(source).expanduser().resolve())


def _load_folder(folder: Folder) -> Prior:
    if not folder.has(CARD) and folder.first(INDEX, *CONFIGS):
        return load_diffusers(folder)
    for name in (CARD, WEIGHTS):
        if not folder.has(name):
            raise Refused(
                f"model {folder.source} is not a prior: it has no {name}. "
                "Give the folder that holds it, a diffusers model's folder, or an ADM state dict's own path."
            )
    return Prior.from_files({name: folder.read(name) for name in (CARD, WEIGHTS)}, folder.source)
