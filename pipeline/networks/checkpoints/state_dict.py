"""Foreign weights, from safetensors or from a pickle that holds nothing but tensors."""

import io
import pickletools
import re
import warnings
import zipfile

import torch
from torch import Tensor

from pipeline.errors import Refused
from pipeline.networks.prior import MAX_HEADER_BYTES, read_tensors

MAX_EXPANSION = 4
"""How many times its file's size a checkpoint may take in memory. Tied weights and zipped ones take a little more."""

# torch's own list runs no code either, but has bytearray and others that allocate whatever they are told to.
_PLAIN = re.compile(r"collections OrderedDict|torch\._utils _rebuild_(tensor|parameter)\w*|torch [A-Z]\w*Storage")


def read_state_dict(content: bytes, source: str) -> dict[str, Tensor]:
    if source.lower().endswith(".safetensors"):
        return read_tensors(content, source)
    try:
        _check_pickles(content, source)
        with warnings.catch_warnings(action="ignore"):
            weights = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Refused:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise Refused(
            f"{source} is truncated, damaged, or holds more than plain weights. Copy it again, "
            "or save the network's state_dict() alone."
        ) from error
    if not isinstance(weights, dict):
        raise Refused(f"{source} holds a {type(weights).__name__}. Save the network's state_dict() alone.")
    for name, value in weights.items():
        if not (isinstance(name, str) and isinstance(value, Tensor) and value.layout == torch.strided and value.is_cpu):
            raise Refused(f"{source}: {name!r:.80} is not a plain weight. Save the network's state_dict() alone.")
    # With a stride of 0, one stored value stands for any number of them.
    _check_expansion(sum(value.numel() * value.element_size() for value in weights.values()), content, source)
    return weights


def _check_expansion(size: int, content: bytes, source: str) -> None:
    if size > MAX_EXPANSION * len(content):
        raise Refused(
            f"{source} has {len(content):,} bytes that expand to {size:,}, and the limit is {MAX_EXPANSION} times. "
            "Save the network's state_dict() alone, with torch.save."
        )


def _check_pickles(content: bytes, source: str) -> None:
    """Read, without running them, the pickles in torch's zip, or the five that start its older format."""
    pickles = [io.BytesIO(content[:MAX_HEADER_BYTES])] * 5
    if content.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            _check_expansion(sum(each.file_size for each in archive.infolist()), content, source)
            members = [each for each in archive.infolist() if each.filename.lower().endswith(".pkl")]
            pickles = [io.BytesIO(archive.open(each).read(MAX_HEADER_BYTES)) for each in members]
    for stream in pickles:
        for operation, name, _ in pickletools.genops(stream):
            if operation.name == "GLOBAL" and not _PLAIN.fullmatch(str(name)):
                raise Refused(
                    f"{source} holds more than plain weights: it calls {str(name).replace(' ', '.'):.80}, "
                    "and is not opened. Save the network's state_dict() alone."
                )
