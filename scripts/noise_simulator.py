"""Clean photographs with the noise of cameras, film and JPEG, to train the noise network on.

Breadth counts for more than realism. The shape of the noise is drawn first and its level afterwards, so that coarse
noise is as often strong as fine noise is.
"""

import io
import math
import string
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor

from pipeline.inverse.spectrum import colour_basis

SIDE = 192
_DOWN, _ACROSS = 16 * torch.fft.fftfreq(SIDE)[:, None], 16 * torch.fft.rfftfreq(SIDE)
"""In sixteenths of a cycle a pixel, as are all frequencies here."""
_COLOURS = colour_basis(torch.empty(1, 3))


class Example(NamedTuple):
    clean: Tensor
    """(3, SIDE, SIDE) on [0, 1]."""
    noisy: Tensor
    steps: Tensor | None
    """The quantisation tables, if the file is still a JPEG."""


def example(photograph: Image.Image, random: Generator) -> Example:
    grey = random.random() < 0.27
    clean = _scene(photograph, grey, random)
    kind = random.choice(["none", "white", "camera", "film"], p=[0.2, 0.08, 0.37, 0.35])
    noisy = clean if kind == "none" else clean + _noise(clean, kind, grey, random)
    if random.random() < 0.3:
        clean, noisy = _developed(torch.stack([clean, noisy]), random)
    if random.random() < 0.1:
        clean, noisy = _speckled(torch.stack([clean, noisy]), random)
    if grey and random.random() < 0.3:
        toning = torch.tensor([random.uniform(0.7, 1), 1, random.uniform(1, 1.5)]).float() ** random.choice(
            [1, 1, -0.5]
        )
        clean, noisy = (each.clamp(1e-4, 1) ** toning[:, None, None] for each in (clean, noisy))
    noisy, steps = (255 * noisy.clamp(0, 1)).round() / 255, None
    if random.random() < {"none": 0.3, "white": 0.2}.get(kind, 0.55):
        subsampling = int(random.choice([0, 1, 2, 2]))
        noisy, steps = _through_jpeg(noisy, subsampling, random)
        # The colour detail that subsampling loses is no noise, since removing more would not bring it back.
        clean = _with_soft_colour(clean, 2 if subsampling == 2 else 1, 2) if subsampling else clean
    if kind != "none" and random.random() < 0.1:
        part = int(SIDE / random.uniform(1.1, 2.5))
        both = F.interpolate(torch.stack([clean, noisy])[..., :part, :part], SIDE, mode="bicubic").clamp(0, 1)
        return Example(both[0], (255 * both[1]).round() / 255, None)
    return Example(clean, noisy, steps if random.random() < 0.65 else None)


def _log_uniform(random: Generator, low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))


def _normal(random: Generator, *shape: int) -> Tensor:
    return torch.from_numpy(random.standard_normal(shape, np.float32))


def _filtered(planes: Tensor, response: Tensor) -> Tensor:
    return torch.fft.irfft2(torch.fft.rfft2(planes) * response)


def _scene(photograph: Image.Image, grey: bool, random: Generator) -> Tensor:
    """The photographs are much reduced, so most are enlarged again, to be as soft as a scan or a camera's own file."""
    zoom = random.choice([1, random.uniform(0.65, 1), _log_uniform(random, 1, 3.5), 5], p=[0.3, 0.17, 0.48, 0.05])
    side = min(SIDE / zoom, *photograph.size)
    left, top = (int(random.uniform(0, each - side)) for each in photograph.size)
    picture = photograph.resize((SIDE, SIDE), Image.Resampling.LANCZOS, (left, top, left + side, top + side))
    if random.random() < 0.03:
        picture = _page(random)
    choice = random.random()
    if choice < 0.12:
        picture = picture.filter(ImageFilter.GaussianBlur(_log_uniform(random, 0.5, 3)))
    elif choice < 0.27:
        picture = picture.filter(
            ImageFilter.UnsharpMask(zoom * random.uniform(0.6, 2), int(random.integers(30, 130)), 0)
        )
    x = torch.from_numpy(np.rot90(picture, random.integers(4)).transpose(2, 0, 1).copy()) / 255
    if choice > 0.96:
        shake = torch.full((3, 1, 1, 2 * int(random.integers(1, 8)) + 1), 1.0)
        x = F.conv2d(F.pad(x, (shake.shape[3] // 2,) * 2, "replicate"), shake / shake.shape[3], groups=3)
    if random.random() < 0.3:
        x = x[random.permutation(3)]
    x = x.mean(dim=0).lerp(x, 0 if grey else _log_uniform(random, 0.6, 1.8)).clamp(0, 1)
    if not grey and random.random() < 0.2:
        x = _with_soft_colour(x, 2, 2)
    if random.random() < 0.17:
        # Much of a large scan is sky or wall, with little but a few shapes in it.
        bare = F.interpolate(F.avg_pool2d(x, 48)[None], SIDE, mode="bicubic")[0]
        bare = bare.lerp(bare.mean(dim=(1, 2), keepdim=True), random.random())
        shapes = F.interpolate(_normal(random, 1, 1, 4, 4), SIDE, mode="bicubic")[0] - random.uniform(0.5, 2.5)
        x = bare.lerp(x, (shapes * random.uniform(5, 40)).clamp(0, 1)).clamp(0, 1)
    if random.random() < 0.6:
        black = random.uniform(0, 0.25) * (random.random() < 0.35)
        x = black + (random.uniform(0.5, 1.1) - black) * (x + 1e-4) ** _log_uniform(random, 0.7, 1.7)
    return x.clamp(0, 1)


def _with_soft_colour(x: Tensor, down: int, across: int) -> Tensor:
    brightness = 0.299 * x[0] + 0.587 * x[1] + 0.114 * x[2]
    colour = F.interpolate(F.avg_pool2d(x - brightness, (down, across))[None], SIDE, mode="bilinear")[0]
    return (brightness + colour).clamp(0, 1)


def _developed(pictures: Tensor, random: Generator) -> Tensor:
    """A steep tone curve, whose shoulder and toe leave next to no noise near white and black."""
    pivot = pictures[0].mean().lerp(torch.tensor(0.5), random.random()) + random.normal(-0.05, 0.1)
    return ((pictures - pivot) * random.uniform(4, 12)).sigmoid()


def _speckled(pictures: Tensor, random: Generator) -> Tensor:
    """Dust, which is not noise."""
    sheet = Image.new("L", (SIDE, SIDE))
    for centre in random.uniform(0, SIDE, (random.integers(2, 25), 2)).tolist():
        ImageDraw.Draw(sheet).circle(centre, _log_uniform(random, 0.5, 3), int(random.integers(80, 256)))
    cover = torch.from_numpy(np.array(sheet.filter(ImageFilter.GaussianBlur(random.uniform(0.4, 1.2))))) / 255
    return pictures + cover * (int(random.integers(2)) - pictures)


def _page(random: Generator) -> Image.Image:
    """Small print from edge to edge, which has the spectrum of grain."""
    paper, ink = (tuple(random.integers(*span, size=3).tolist()) for span in ((200, 256), (0, 90)))
    paper, ink = (paper, ink) if random.random() < 0.75 else (ink, paper)
    page, size = Image.new("RGB", (SIDE, SIDE), paper), int(random.integers(8, 20))
    for row in range(-3, SIDE, size + int(random.integers(4))):
        line = "".join(random.choice(list(string.ascii_lowercase + "     "), 3 * SIDE // size))
        ImageDraw.Draw(page).text((-5, row), line, ink, font_size=size)
    return page


def _noise(clean: Tensor, kind: str, grey: bool, random: Generator) -> Tensor:
    white = _normal(random, 1 if grey else 3, SIDE, SIDE)
    if kind == "white":
        noise, level = white, _log_uniform(random, 1, 60)
    else:
        noise = _filtered(white, (_camera if kind == "camera" else _film)(random)[: len(white)])
        if not grey:
            mixing = _COLOURS.T * (0.15 * _normal(random, 3, 1)).exp()
            noise = (mixing @ noise.flatten(1)).reshape(noise.shape)
        level = min(30, random.lognormal(math.log(5 if kind == "camera" else 6), 0.65))
        if random.random() < 0.3:
            # Noise reduction leaves speckles, and silver grains are lopsided.
            noise = noise / noise.std()
            noise = noise * (noise.abs() + 0.3) ** random.uniform(0, 0.4) + random.normal(0, 0.04) * (
                noise.square() - 1
            )
    if kind != "white" or random.random() < 0.4:
        noise = noise * _unevenness(clean, kind, random)
    return noise * (level / 255 / noise.square().mean().sqrt())


def _radius(random: Generator) -> Tensor:
    stretch = math.exp(random.normal(0, 0.07))
    return (_DOWN * stretch).hypot(_ACROSS / stretch)


def _falling(radius: Tensor, width: float, random: Generator) -> Tensor:
    """An amplitude that falls from 1, anywhere from steeply to with a long tail."""
    if random.random() < 0.6:
        return (-((radius / width) ** random.uniform(1, 2.6))).exp()
    return (1 + (radius / width).square()) ** -random.uniform(0.7, 2.5)


def _sharpening(radius: Tensor, random: Generator) -> Tensor:
    return 1 + random.uniform(0, 2) * (1 - (-(radius / random.uniform(1.5, 6)).square()).exp())


def _camera(random: Generator) -> Tensor:
    """Each colour component's amplitude. Demosaicing and noise reduction leave colour coarser than brightness."""
    radius = _radius(random)
    brightness = _falling(radius, _log_uniform(random, 2, 12), random)
    if random.random() < 0.4:
        brightness = brightness * _sharpening(radius, random)
    if random.random() < 0.35:
        brightness = brightness + random.uniform(0, 1.2) * _falling(radius, _log_uniform(random, 0.4, 2), random)
    colour = _falling(radius, _log_uniform(random, 0.6, 5), random) + _log_uniform(random, 0.003, 0.08)
    colour = colour * brightness.amax() * min(3, random.lognormal(0, 0.6))
    return torch.stack([brightness, colour, colour * random.lognormal(-0.1, 0.2)])


def _film(random: Generator) -> Tensor:
    """The same for grain, which is one to ten pixels wide, over a scanner's white noise."""
    radius, width = _radius(random), _log_uniform(random, 0.8, 12)
    brightness = _falling(radius, width, random)
    if random.random() < 0.35:
        brightness = brightness.hypot(_log_uniform(random, 0.3, 3) * _falling(radius, width / 3, random))
    if random.random() < 0.3:
        brightness = brightness.hypot(_log_uniform(random, 0.08, 0.6) * _falling(radius, random.uniform(4, 9), random))
    if random.random() < 0.35:
        brightness = brightness * _sharpening(radius * max(1, 4 / width), random)
    colour = brightness if random.random() < 0.5 else _falling(radius, width * random.uniform(0.3, 1), random)
    colour = colour * _log_uniform(random, 0.08, 1.4)
    amplitude = torch.stack([brightness, colour, colour * random.lognormal(-0.1, 0.25)])
    return amplitude.hypot(amplitude.square().mean().sqrt() * _log_uniform(random, 0.01, 0.8))


def _unevenness(clean: Tensor, kind: str, random: Generator) -> Tensor:
    """The level by brightness, by region, and beside edges, where a camera's noise reduction holds back."""
    tones = np.linspace(0, 1, 9)
    curve = random.normal(random.normal(0, 0.07), 0.13, 9).cumsum()
    if random.random() < (0.8 if kind == "camera" else 0.55):
        # A tone curve has a toe and a shoulder, which flatten the noise with the picture.
        peak = random.uniform(0.1, 0.45) if kind == "camera" else random.uniform(0.25, 0.8)
        toe, shoulder = (1 - tones / peak).clip(0), ((tones - peak) / (1 - peak)).clip(0)
        curve = curve / 2 - random.uniform(0, 1.4) * toe**2 - random.uniform(0.2, 1.4) * shoulder**1.5
    table = torch.from_numpy(np.interp(np.linspace(0, 1, 256), tones, curve)).float()
    brightness = clean.mean(dim=0, keepdim=True)
    level = table[(255 * brightness.lerp(clean, random.random())).long()]
    if random.random() < 0.3:
        level += F.interpolate(0.22 * _normal(random, 1, 1, 2, 2), SIDE, mode="bilinear", align_corners=True)[0]
    if kind == "camera" and random.random() < 0.4:
        edges = F.avg_pool2d((brightness - brightness.roll((2, 2), (1, 2))).abs(), 4)[None]
        level += random.uniform(0, 0.5) * F.interpolate(edges / (edges + 0.04), SIDE, mode="bilinear")[0]
    return level.exp()


def _through_jpeg(noisy: Tensor, subsampling: int, random: Generator) -> tuple[Tensor, Tensor]:
    quality = int(random.integers(65, 99) if random.random() < 0.82 else random.integers(15, 65))
    # Tiles are cut at this place in the grid of blocks, unless the picture was cropped or turned.
    top, left = (3, 5) if random.random() < 0.6 else random.integers(8, size=2)
    pixels, file = (255 * noisy).round().byte().permute(1, 2, 0).numpy(), io.BytesIO()
    padded = Image.fromarray(np.pad(pixels, ((top, 0), (left, 0), (0, 0)), "edge"))
    padded.save(file, "JPEG", quality=quality, subsampling=subsampling)
    with Image.open(file) as image:
        steps = torch.tensor([image.quantization[0], image.quantization[1]]).reshape(2, 8, 8)  # type: ignore[attr-defined]
        return torch.from_numpy(np.array(image)[top:, left:]).permute(2, 0, 1) / 255, steps
