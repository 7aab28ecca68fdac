"""A prior: a network and a card that describes it, stored as safetensors and JSON. Loading one runs no code from it."""

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import safetensors.torch
import torch
from pydantic import Field, JsonValue, ValidationError, model_validator
from safetensors import SafetensorError
from torch import Tensor, nn

from pipeline.diffusion.denoiser import per_row
from pipeline.diffusion.noise_profile import NoiseMix, NoiseProfile
from pipeline.diffusion.prediction import Prediction, c_skip_c_out
from pipeline.diffusion.samplers import Sampler
from pipeline.diffusion.sde import AnyProcess
from pipeline.errors import Refused
from pipeline.networks.architectures import AnyArchitecture, CustomArchitecture, DataSpec
from pipeline.settings import Settings, checked, explain, parse_json
from pipeline.units import UNIT, Range, ValueRange

FORMAT_VERSION = 1
CARD = "prior.json"
WEIGHTS = "weights.safetensors"
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
MAX_SIZE = 4096
MAX_IMAGE_VALUES = 2**26
MAX_PARAMETERS = 2**31
MAX_HEADER_BYTES = 8 * 2**20

Side = Annotated[int, Field(ge=1, le=MAX_SIZE)]


class DataStatistics(Settings):
    """Of the training pixels, on [-1, 1]."""

    mean: float = 0.0
    std: float = Field(0.5, gt=0)
    spectrum: tuple[tuple[float, ...], ...] | None = Field(
        None, description="Mean power of each colour component against spatial frequency, if it was measured."
    )


class PriorConfig(Settings):
    format_version: int = FORMAT_VERSION
    network: AnyArchitecture
    sde: AnyProcess
    prediction: Prediction
    channels: int = Field(ge=1)
    size: tuple[Side, Side] = Field(description="Height and width of the training images.")
    patches: bool = Field(False, description="Whether those were patches of larger images.")
    classes: tuple[str, ...] = ()
    range: Range = Field(
        UNIT,
        exclude_if=lambda bounds: bounds == UNIT,
        description="The values, in the data's own units, that the network knows as 0 and 1.",
    )
    data: DataStatistics = DataStatistics()
    noise: NoiseMix = Field(NoiseMix(), description="What it was trained on beside white noise, and so can be told of.")
    provenance: dict[str, JsonValue] = Field({}, description="Where the weights come from. Nothing depends on it.")

    @model_validator(mode="after")
    def _images_are_possible(self) -> Self:
        if self.channels * math.prod(self.size) > MAX_IMAGE_VALUES:
            raise ValueError(
                f"channels and size make images of {[self.channels, *self.size]}, "
                f"and the limit is {MAX_IMAGE_VALUES:,} values"
            )
        if self.data.spectrum and len(self.data.spectrum) != self.channels:
            raise ValueError(
                f"data.spectrum has {len(self.data.spectrum):,} components, but channels is {self.channels}"
            )
        if self.noise.total() and not self.network.takes_profile():
            raise ValueError(f"noise needs a network that can be told of it, and a {self.network.kind} cannot")
        return self

    @property
    def units(self) -> ValueRange:
        """`range`, with the conversions to [0, 1] and back."""
        return ValueRange(*self.range)

    def build(self) -> nn.Module:
        """The network, with fresh weights."""
        return self.network.build(DataSpec(self.channels, len(self.classes), self.data.std, self.sde, self.prediction))


class Prior(nn.Module):
    """A frozen network as a `VarianceDenoiser`."""

    def __init__(self, card: PriorConfig, network: nn.Module) -> None:
        super().__init__()
        self.card = card
        self.network = network.eval().requires_grad_(False)
        self.precision = torch.float32

    def place(self, device: torch.device, precision: torch.dtype = torch.float32) -> Self:
        """Move to a device, channels-last. Only the network computes in `precision`."""
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.precision = precision
        return self

    def with_variance(
        self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None, profile: NoiseProfile | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if profile is not None and not self.card.noise.total():
            raise ValueError("This prior was trained on white noise alone, so it takes no profile.")
        told = () if profile is None else (profile,)
        if self.precision == torch.float32:
            raw = self.network(noisy, sigma, label, *told)
        else:
            with torch.autocast(noisy.device.type, self.precision):
                raw = self.network(noisy, sigma, label, *told).to(noisy.dtype)
        raw, mix = raw[:, : self.card.channels], raw[:, self.card.channels :]
        skip, out = c_skip_c_out(self.card.prediction, per_row(sigma), self.card.data.std)
        return skip * noisy + out * raw, (mix + 1) / 2 if mix.numel() else None

    def forward(
        self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None, profile: NoiseProfile | None = None
    ) -> Tensor:
        return self.with_variance(noisy, sigma, label, profile)[0]

    def sample(
        self,
        count: int = 1,
        *,
        size: int | tuple[int, int] | None = None,
        label: str | int | None = None,
        guidance: float = 1.0,
        sampler: str | Mapping[str, Any] | Sampler = "ancestral",
        seed: int = 0,
        precision: str = "auto",
    ) -> Tensor:
        """Images (count, C, H, W) in this prior's range, on its device: those of the `sample` job with these keys."""
        # That module builds on this one.
        from pipeline.networks.sampling import SampleArguments, sample_prior

        arguments = {"count": count, "size": size, "label": label, "guidance": guidance, "sampler": sampler}
        return sample_prior(self, checked(SampleArguments, **arguments, seed=seed, precision=precision))

    def parameter_count(self) -> int:
        return sum(each.numel() for each in self.parameters())

    def class_index(self, label: str) -> int:
        classes = self.card.classes
        if not classes:
            raise Refused(f'label is "{label}", but this prior has no classes. Train one with conditional=true.')
        matches = [label] if label in classes else [name for name in classes if name.casefold() == label.casefold()]
        if len(matches) != 1:
            listed = ", ".join(classes[:30]) + (", …" if len(classes) > 30 else "")
            raise Refused(f'label "{label}" is not one of this prior\'s classes: {listed}.')
        return classes.index(matches[0])

    def digest(self) -> str:
        """SHA-256 of the weights and of all that gives them meaning. Exporting or moving a prior keeps it."""
        # Defaults are left out, so that a field added by a later format changes no digest.
        meaning = self.card.model_dump(mode="json", exclude={"format_version", "provenance"}, exclude_defaults=True)
        if isinstance(self.card.network, CustomArchitecture):
            # Its kind and its defaults are a plugin's to change.
            meaning["network"] = self.card.network.model_dump(mode="json")
        text = json.dumps([self.card.sde.kind, meaning, weights_digest(self.network)], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def files(self) -> dict[str, bytes]:
        """The content of a prior's folder, in the order to write it: the card marks it as whole."""
        return {
            WEIGHTS: safetensors.torch.save(storable(self.network.state_dict())),
            CARD: self.card.model_dump_json(indent=2).encode() + b"\n",
        }

    def save(self, folder: str | Path) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in self.files().items():
            Path(folder, name).write_bytes(content)

    @classmethod
    def from_weights(cls, card: PriorConfig, weights: Mapping[str, Tensor], source: str) -> Self:
        """Every weight must be there, fit and be finite: a prior never runs on random ones."""
        expected = weight_shapes(card, source)
        found = {name: value.shape for name, value in weights.items()}
        for name in sorted(expected.keys() | found.keys()):
            if expected.get(name) != found.get(name):
                has, needs = (list(shapes[name]) if name in shapes else "nothing" for shapes in (found, expected))
                raise Refused(
                    f"{source}: the weights do not fit the architecture. For {name} they hold {has}, "
                    f"and it needs {needs}. Use the weights and the description of one and the same model."
                )
            if weights[name].dtype not in FLOATS:
                raise Refused(f"{source}: the weight {name} is {weights[name].dtype}. Use floats of 16 bits or more.")
            if not weights[name].isfinite().all():
                raise Refused(f"{source}: the weight {name} is not finite. Use an earlier checkpoint.")
        with torch.random.fork_rng(devices=[]):
            network = card.build()
        network.load_state_dict(weights)
        return cls(card, network)

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], source: str) -> Self:
        card = read_card(files[CARD], f"{source}/{CARD}")
        return cls.from_weights(card, read_tensors(files[WEIGHTS], f"{source}/{WEIGHTS}"), source)


def weight_shapes(card: PriorConfig, source: str) -> dict[str, torch.Size]:
    """What a card's network holds, found without allocating it."""
    try:
        with torch.device("meta"):
            shapes = {name: value.shape for name, value in card.build().state_dict().items()}
    except Refused:
        raise
    except Exception as error:  # diffusers checks few of its arguments, so a wrong one can raise anything.
        raise Refused(
            f"{source} describes a network that cannot be built: {error!s:.300}. Use another model."
        ) from error
    if (count := sum(map(math.prod, shapes.values()))) > MAX_PARAMETERS:
        raise Refused(
            f"{source} describes a network of {count:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
            "Use another model."
        )
    return shapes


def try_network(card: PriorConfig) -> None:
    """Before a plugin's network is trained: refuse one that could not be stored and loaded again, or does not run."""
    source, noisy = f"network.kind={card.network.kind}", torch.zeros(2, card.channels, *card.size)
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            network = Prior.from_files(Prior(card, card.build()).files(), source).place(noisy.device).network
            raw = network(noisy, torch.ones(2))
            if card.classes:
                network(noisy, torch.ones(2), torch.tensor([0, len(card.classes)]))
    except Refused:
        raise
    except Exception as error:
        raise Refused(
            f"{source} cannot be built, stored and called as network(noisy, sigma, label=None) on images of "
            f"{list(noisy.shape)} ({type(error).__name__}: {error!s:.300}). Correct its plugin."
        ) from error
    if not isinstance(raw, Tensor) or raw.shape != noisy.shape:
        gave = list(raw.shape) if isinstance(raw, Tensor) else f"a {type(raw).__name__}"
        raise Refused(f"{source} returns {gave} for images of {list(noisy.shape)}. Return a tensor of their shape.")


def storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.detach().cpu().contiguous() for name, value in tensors.items()}


def weights_digest(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(storable(network.state_dict()).items()):
        digest.update(name.encode())
        digest.update(value.numpy().tobytes())
    return digest.hexdigest()


def read_tensors(content: bytes, source: str) -> dict[str, Tensor]:
    if content[8:9] != b"{" and content.startswith((b"PK\x03\x04", b"\x80")):
        raise Refused(f"{source} is a pickle, not safetensors, and is not opened. Save the weights with safetensors.")
    try:
        if (header := int.from_bytes(content[:8], "little")) > MAX_HEADER_BYTES:
            raise SafetensorError(f"its header claims {header:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
        return safetensors.torch.load(content)
    except (SafetensorError, KeyError, TypeError, RuntimeError) as error:  # The others are torch's, for odd tensors.
        raise Refused(f"{source} is truncated or damaged ({error!s:.300}). Copy it again, or use another.") from error


def read_json(content: bytes, source: str) -> dict[str, Any]:
    try:
        fields = parse_json(content)
    except ValueError as error:
        raise Refused(f"{source} is truncated or is not JSON ({error}). Copy it again, or use another.") from error
    if not isinstance(fields, dict):
        raise Refused(f"{source} does not hold a JSON object. Copy it again, or use another.")
    return fields


def read_card(content: bytes, source: str) -> PriorConfig:
    fields = read_json(content, source)
    version = fields.get("format_version")
    if version != FORMAT_VERSION:
        raise Refused(
            f"{source} has format version {version!s:.80}, but {FORMAT_VERSION} is read here. Upgrade scorepipe."
        )
    try:
        return PriorConfig.model_validate(fields)
    except ValidationError as error:
        raise Refused(f"{source}: {explain(error, [PriorConfig])}") from error
