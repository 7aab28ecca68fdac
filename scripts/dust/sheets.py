"""Sheets of drawn damage, and of things that look like damage. Each is (SIDE, SIDE), an opacity on [0, 1]."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import gaussian_filter

SIDE = 512
_FINE = 4
"""Shapes are drawn this many times larger, for smooth edges."""


def log_uniform(random: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** random.random())


def field(random: Generator, size: float) -> np.ndarray:
    """Noise of about unit variance, which is smooth over `size` pixels."""
    coarse = random.standard_normal((round(SIDE / size),) * 2, np.float32)
    return np.asarray(Image.fromarray(coarse).resize((SIDE, SIDE), Image.Resampling.BICUBIC))


class _Canvas:
    def __init__(self) -> None:
        self.image = Image.new("L", (SIDE * _FINE,) * 2)
        self.draw = ImageDraw.Draw(self.image)

    def line(self, points: np.ndarray, width: float, opacity: float) -> None:
        self.draw.line((points * _FINE).ravel().tolist(), int(255 * opacity), max(1, round(width * _FINE)))

    def disc(self, centre: np.ndarray, radius: float | np.ndarray, opacity: float) -> None:
        self.draw.ellipse((np.r_[centre - radius, centre + radius] * _FINE).tolist(), int(255 * opacity))

    def sheet(self, blur: float) -> np.ndarray:
        return gaussian_filter(np.asarray(self.image.reduce(_FINE), np.float32) / 255, blur)


def _path(start: np.ndarray, angles: np.ndarray, step: float) -> np.ndarray:
    return start + step * np.c_[np.cos(angles), np.sin(angles)].cumsum(axis=0)


def specks(random: Generator, outlines: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Real `outlines`, given by kind: specks, and then the longer hairs and scratches."""
    canvas, scale, hairs = _Canvas(), 0.13 * 8 ** random.random() ** 1.4, log_uniform(random, 0.04, 0.4)
    for _ in range(round(log_uniform(random, 20, 200) / scale**0.8)):
        kind = outlines[int(random.random() < hairs)]
        outline, angle = kind[random.integers(len(kind))], random.uniform(0, 2 * np.pi)
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        points = outline @ turn * scale * log_uniform(random, 0.65, 1.4) + random.uniform(0, SIDE, 2)
        canvas.draw.polygon((points * _FINE).ravel().tolist(), int(255 * random.uniform(0.3, 1)))
    uneven = 1 + random.uniform(0, 0.3) * field(random, random.uniform(2, 6))
    return (canvas.sheet(random.uniform(0.2, 0.4 + 0.8 * scale)) * uneven).clip(0, 1)


def scratches(random: Generator) -> np.ndarray:
    """Along the film, in dashes that come and go, or on a print in any direction."""
    canvas, along_film = _Canvas(), random.random() < 0.75
    thickness, typical = log_uniform(random, 0.5, 1.4 if random.random() < 0.75 else 3.5), log_uniform(random, 12, 250)
    heading = random.normal(0, 0.015)
    for _ in range(round(log_uniform(random, 900, 4000) / (typical * thickness) ** 0.85)):
        steps = max(4, round(typical * log_uniform(random, 0.3, 3) / 2))
        angle = heading + random.normal(0, 0.008) if along_film else random.uniform(0, 2 * np.pi)
        bend = random.normal(0, 0.0001 if along_film else 0.008) * np.arange(steps)
        points = _path(random.uniform(-SIDE / 4, SIDE, 2), angle + bend, 2)
        flicker = gaussian_filter(random.standard_normal(steps), log_uniform(random, 0.7, 8))
        taper = np.sin(np.pi * np.linspace(0.03, 0.97, steps) ** log_uniform(random, 0.5, 2)) ** random.uniform(0.2, 1)
        opacity = random.uniform(0.3, 1) * taper * (1 + random.uniform(0.1, 0.5) * flicker / flicker.std())
        width = thickness * log_uniform(random, 0.7, 1.4)
        for index in range(steps - 1):
            canvas.line(points[index : index + 2], width, opacity[index].clip(0, 1))
    return canvas.sheet(random.uniform(0.2, 0.4 + 0.2 * thickness))


def cracks(random: Generator) -> np.ndarray:
    """They wander, branch, swell and flake, as a print's emulsion does along a fold."""
    canvas, thickness, rough = _Canvas(), log_uniform(random, 0.6, 4), random.uniform(0.1, 0.6)
    waiting = [
        (random.uniform(0, SIDE, 2), random.uniform(0, 2 * np.pi), thickness * log_uniform(random, 0.5, 1.5), 150)
        for _ in range(round(log_uniform(random, 8, 50) / thickness**0.3))
    ]
    while waiting:
        start, angle, width, longest = waiting.pop()
        steps = int(random.integers(longest // 8 + 3, longest + 4))
        kinks = random.normal(0, 0.5, steps) * (random.random(steps) < 0.05)
        jitter = gaussian_filter(random.normal(0, 1.5 * rough, steps), 0.8)
        angles = angle + (random.normal(0, 0.04, steps) + kinks).cumsum() + jitter
        points, opacity = _path(start, angles, 2), random.uniform(0.45, 1)
        widths = width * np.exp(gaussian_filter(random.normal(0, 1, steps), 2.5)) * np.linspace(1.2, 0.5, steps)
        for index in range(steps - 1):
            canvas.line(points[index : index + 2], widths[index], opacity)
            canvas.disc(points[index], widths[index] / 2, opacity)
            if random.random() < 0.03:
                canvas.disc(points[index] + random.normal(0, width, 2), width * random.uniform(0.3, 1.1, 2), opacity)
            if longest > 10 and random.random() < 0.02:
                waiting.append((points[index], angles[index] + random.normal(0, 0.9), width * 0.65, longest // 3))
    uneven = 1 + random.uniform(0.05, 0.3) * field(random, random.uniform(1.5, 5))
    return (canvas.sheet(random.uniform(0.3, 0.6 + 0.15 * thickness)) * uneven).clip(0, 1)


def stars(random: Generator) -> np.ndarray:
    """Points, of which most are faint, through one lens. A few have a halo, or are galaxies."""
    sheet = np.zeros((SIDE, SIDE), np.float32)
    blur = log_uniform(random, 0.5, 1.4)
    for count, spread in ((round(log_uniform(random, 500, 7000)), 1.0), (int(random.integers(0, 120)), 2.2)):
        points = np.zeros_like(sheet)
        points[*random.integers(0, SIDE, (2, count))] = (0.05 * random.random(count) ** -0.9).clip(0, 8)
        widths = blur * spread ** random.uniform(0.5, 1.4, 2)
        sheet += 2 * np.pi * widths.prod() * (gaussian_filter(points, widths) + 0.3 * gaussian_filter(points, 3 * blur))
    galaxies = _Canvas()
    for centre in random.uniform(0, SIDE, (round(log_uniform(random, 3, 400)), 2)):
        size, angle = log_uniform(random, 0.5, 3), random.uniform(0, np.pi)
        galaxies.line(_path(centre, np.full(2, angle), size * random.uniform(1, 3)), size, random.uniform(0.3, 1))
    return (sheet + galaxies.sheet(1.3 * blur)).clip(0, 1)


def lettering(random: Generator, fonts: Sequence[Path]) -> np.ndarray:
    canvas, top = _Canvas(), 0.0
    letters = list("eeettaaoiiinnsshrdlcumwfgypbvkj.,.,:;'-!?()=/0123456789" + " " * 12)
    while top < SIDE:
        size = log_uniform(random, 6, 36)
        font = ImageFont.truetype(fonts[random.integers(len(fonts))], size * _FINE)
        for _ in range(random.integers(1, 5)):
            text = "".join(random.choice(letters, round(random.uniform(0.5, 2) * SIDE / size)))
            canvas.draw.text((0, top * _FINE), text.upper() if random.random() < 0.3 else text, 255, font)
            top += 1.3 * size
        top += random.uniform(0, 40)
    canvas.image = canvas.image.rotate(random.normal(0, 2 if random.random() < 0.6 else 30))
    return canvas.sheet(random.uniform(0.2, 0.7))


def handwriting(random: Generator) -> np.ndarray:
    """Hollerbach's (1981) model: a pen that oscillates as it moves along the line."""
    canvas, size, slant = _Canvas(), log_uniform(random, 3, 10), random.uniform(0, 0.6)
    for top in np.arange(0, SIDE, size * random.uniform(4, 9)):
        left = 0.0
        while left < SIDE:
            time = np.arange(0, random.uniform(5, 40), 0.35)
            swell, phase = (gaussian_filter(random.normal(0, 2.2, len(time)), 5) for _ in range(2))
            up = size * np.exp(swell) * np.sin(time) / 1.5
            across = left + size * (0.22 * time + 0.4 * np.cos(time + 2 * phase)) + slant * up
            canvas.line(np.c_[across, top - up], max(0.8, size / 5), random.uniform(0.7, 1))
            left = across[-1] + size * random.uniform(1, 3)
    canvas.image = canvas.image.rotate(random.normal(0, 12))
    return canvas.sheet(random.uniform(0.3, 0.9))


def wires(random: Generator) -> np.ndarray:
    """Rigging and cables: long, even, straight or sagging, and in fans or side by side."""
    canvas = _Canvas()
    for _ in range(random.integers(3, 7)):
        centre, angle = random.uniform(0, SIDE, 2), random.uniform(0, 2 * np.pi)
        width, opacity, fan = log_uniform(random, 0.5, 3.5), random.uniform(0.6, 1), random.random() < 0.5
        sag = random.normal(0, log_uniform(random, 0.003, 0.03)) * (random.random() < 0.5) * np.arange(100)
        for _ in range(random.integers(1, 7)):
            angles = angle + random.normal(0, 0.2 if fan else 0.01) + sag
            start = centre - 300 * np.array([np.cos(angle), np.sin(angle)]) + random.normal(0, 1 if fan else 18, 2)
            canvas.line(_path(start, angles, 8), width, opacity)
    return canvas.sheet(random.uniform(0.3, 0.7))


def poles(random: Generator) -> np.ndarray:
    """Masts, spires and railings: upright and even, and mostly on a foot or with a bar across."""
    canvas = _Canvas()
    for foot in random.uniform(0, SIDE, (random.integers(25, 60), 2)):
        width, height, opacity = log_uniform(random, 1, 4), log_uniform(random, 14, 130), random.uniform(0.6, 1)
        up = height * np.array([random.normal(0, 0.04), -1])
        for part, taper in zip(np.arange(4) / 4, np.linspace(1, random.uniform(0.5, 1), 4), strict=True):
            canvas.line(foot + up * np.array([[part], [part + 0.25]]), width * taper, opacity)
        if random.random() < 0.8:
            canvas.disc(foot, width * np.array([random.uniform(2, 9), random.uniform(1, 3)]), random.uniform(0.5, 1))
        for part in random.uniform(0.3, 1, random.integers(3)):
            arm = np.array([[-1, 0], [1, 0]]) * height * random.uniform(0.05, 0.35)
            canvas.line(foot + part * up + arm, 0.7 * width, opacity)
    return canvas.sheet(random.uniform(0.3, 0.7))


def beads(random: Generator) -> np.ndarray:
    """Pearls, buttons, rivets and strings of lights: alike, and evenly spaced."""
    canvas = _Canvas()
    for _ in range(30):
        radius, count = log_uniform(random, 0.7, 3.5), random.integers(6, 30)
        angles = random.uniform(0, 2 * np.pi) + random.normal(0, 0.1) * np.arange(count)
        for point in _path(random.uniform(0, SIDE, 2), angles, radius * log_uniform(random, 2.1, 6)):
            canvas.disc(point, radius, random.uniform(0.7, 1))
    return canvas.sheet(random.uniform(0.3, 0.8))


def eyes(random: Generator) -> np.ndarray:
    """(3, SIDE, SIDE): the whites, the dark irises, lashes, brows and frames, and the lights, to paint in turn."""
    white, dark, light = _Canvas(), _Canvas(), _Canvas()
    for place in np.mgrid[32:SIDE:64, 32:SIDE:64].reshape(2, -1).T:
        centre, iris = place + random.normal(0, 5, 2), log_uniform(random, 2, 11)
        opening, across = random.uniform(0.7, 1.1), np.linspace(-1, 1, 12)
        white.disc(centre, iris * np.array([2.2, opening]), random.uniform(0, 0.7))
        dark.disc(centre - [0, 0.6 * iris], iris * np.array([2.8, 1.8]), random.uniform(0, 0.25))
        dark.disc(centre, iris * np.array([2.2, opening]), 0)
        lid = np.c_[2.3 * across, opening * (across**2 - 1)] * iris
        dark.line(centre + lid, iris * random.uniform(0.2, 0.5), random.uniform(0.5, 1))
        dark.line(centre + 1.2 * lid - [0, 2.3 * iris], iris * 0.6, random.uniform(0, 0.6))
        if iris < 6 and random.random() < 0.3:
            frame = _path(centre - [0.3 * iris, 3.4 * iris], np.linspace(0, 2 * np.pi, 37), 0.6 * iris)
            (light if random.random() < 0.5 else dark).line(frame, random.uniform(0.7, 2), random.uniform(0.5, 1))
        centre = centre + np.array([random.normal(0, 0.3 * iris), 0])
        dark.disc(centre, iris * np.array([1, min(1, opening)]), random.uniform(0.45, 1))
        dark.disc(centre, iris * 0.45, 1)
        for _ in range(1 + (random.random() < 0.25)):
            radii = np.maximum(0.5, iris * random.uniform(0.1, 0.3, 2))
            light.disc(centre + random.uniform(-0.45, 0.45, 2) * iris, radii, random.uniform(0.5, 1))
    return np.stack([white.sheet(0.9), dark.sheet(0.8), light.sheet(random.uniform(0.3, 0.7))])
