"""Renders the procedural scenes that the mini models were trained on, as the ground truth for their prompts."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from .prompts import SLOTS

COLORS = {
    "red": (0.88, 0.14, 0.14), "orange": (0.97, 0.55, 0.1), "yellow": (0.97, 0.88, 0.2), "green": (0.2, 0.72, 0.25),
    "teal": (0.1, 0.75, 0.75), "blue": (0.2, 0.4, 0.95), "purple": (0.65, 0.28, 0.85), "white": (0.95, 0.95, 0.95),
    "black": (0.1, 0.1, 0.11), "grey": (0.5, 0.5, 0.52), "navy": (0.12, 0.18, 0.42), "olive": (0.38, 0.42, 0.18),
    "brown": (0.42, 0.26, 0.15), "sand": (0.78, 0.69, 0.52),
}  # fmt: skip
LAYOUT_COUNT = 24  # random layouts to draw; the one with the largest minimum distance between objects is used


def _rotate_coordinates(u: Tensor, v: Tensor, angle: float) -> tuple[Tensor, Tensor]:
    return u * math.cos(angle) + v * math.sin(angle), v * math.cos(angle) - u * math.sin(angle)


def _compute_signed_distance(shape: str, u: Tensor, v: Tensor, radius: float) -> Tensor:
    """Return the distance of each point (`u`, `v`) from the outline of `shape`, negative inside it."""
    norm = u.hypot(v)
    if shape == "star":
        spoke = (torch.atan2(v, u) % (2 * math.pi / 5) - math.pi / 5).abs()
        return norm * torch.cos(spoke - 1.18) - 0.44 * radius
    return {
        "circle": norm - radius,
        "square": torch.maximum(u.abs(), v.abs()) - 0.8 * radius,
        "triangle": torch.maximum(0.866 * u.abs() + 0.5 * v, -v) - 0.58 * radius,
        "ring": (norm - 0.74 * radius).abs() - 0.28 * radius,
    }[shape]


class SceneSampler:
    """Lengths are in units of sqrt(height * width) px, so that a scene is the same at any resolution."""

    def __init__(self, height: int, width: int, seed: int) -> None:
        self.size, self.pixel_size = (height, width), 1 / math.sqrt(height * width)
        self.generator = torch.Generator().manual_seed(seed)
        sides = ((torch.arange(side) + 0.5 - side / 2) * self.pixel_size for side in self.size)
        self.y, self.x = torch.meshgrid(*sides, indexing="ij")

    def draw_uniform(self, minimum: float, maximum: float) -> float:
        return minimum + (maximum - minimum) * float(torch.rand((), generator=self.generator))

    def draw_color(self, name: str) -> Tensor:
        return (torch.tensor(COLORS[name]) + 0.025 * torch.randn(3, generator=self.generator)).view(3, 1, 1)

    def draw_noise(self, frequency: float) -> Tensor:
        rows, columns = (max(2, round(frequency * side * self.pixel_size)) for side in self.size)
        grid = torch.randn(1, 1, rows, columns, generator=self.generator)
        return interpolate(grid, self.size, mode="bicubic", antialias=rows > self.size[0])[0, 0]

    def render_wave(self, u: Tensor, period: float) -> Tensor:
        """Return an antialiased square wave along `u`, from -1 to 1."""
        pixels = period / self.pixel_size
        wave = torch.sin(2 * math.pi * u / period) * min(6, pixels / math.pi)
        return wave.clamp(-1, 1) * min(1, max(0, pixels / 2 - 1))

    def draw_backdrop(self, name: str, shade: str, original: str) -> Tensor:
        """Return the backdrop `name` as [3, height, width]. The generator advances as it does for `original`."""
        (u, v), tile = (
            _rotate_coordinates(self.x, self.y, self.draw_uniform(0, 2 * math.pi)),
            self.draw_uniform(0.12, 0.2),
        )
        noise, wave, uniform = self.draw_noise, self.render_wave, self.draw_uniform
        patterns: dict[str, Callable[[], Tensor]] = {
            "flat": lambda: 0 * u,
            "faded": lambda: 1.4 * u,
            "cloudy": lambda: torch.stack([noise(3 * 2**n) * 0.36 * 0.62**n for n in range(6)]).sum(0),
            "wavy": lambda: 0.6 * wave(u + 0.035 * noise(4) + 0.006 * noise(12), uniform(0.06, 0.1)),
            "tiled": lambda: 0.45 * wave(u + uniform(0, 1), tile) * wave(v + uniform(0, 1), tile) + 0.08 * noise(8),
            "pebbled": lambda: 0.5 * torch.tanh(3 * noise(26)) + 0.12 * noise(60),
        }
        pattern, color, state = patterns[original](), self.draw_color(shade), self.generator.get_state()
        if name != original:
            pattern = patterns[name]()
            self.generator.set_state(state)
        return color * (1 + 0.5 * pattern) + 0.1 * pattern

    def render_finish(self, finish: str, u: Tensor, v: Tensor, period: float) -> Tensor:
        dot_distance = (u % period - period / 2).hypot(v % period - period / 2)
        return {
            "plain": 0 * u,
            "striped": 0.5 + 0.5 * self.render_wave(u, period),
            "dotted": ((0.3 * period - dot_distance) / self.pixel_size + 0.5).clamp(0, 1),
            "checkered": 0.5 + 0.5 * self.render_wave(u, 1.5 * period) * self.render_wave(v, 1.5 * period),
        }[finish]

    def draw_positions(self, count: int, radius: float) -> list[list[float]]:
        extent = torch.tensor(self.size[::-1]) * self.pixel_size / 2 - radius
        layouts = (torch.rand(LAYOUT_COUNT, count, 2, generator=self.generator) * 2 - 1) * extent
        gaps = torch.cdist(layouts, layouts) + 9 * torch.eye(count)
        return layouts[gaps.amin((1, 2)).argmax()].tolist()


def render_scene(words: list[str], height: int, width: int, frame_count: int, seed: int, **edits: str) -> Tensor:
    """Return uint8 [frame_count, height, width, 3]. `edits` replace words by slot, and keep every random draw."""
    original, sampler = dict(zip(SLOTS, words, strict=True)), SceneSampler(height, width, seed)
    count_word, finish, color_name, shape, backdrop, shade = (original | edits).values()
    count = SLOTS["count"].index(count_word) + 1
    frames = sampler.draw_backdrop(backdrop, shade, original["backdrop"]).expand(frame_count, 3, height, width)
    color, period, base_radius = sampler.draw_color(color_name), sampler.draw_uniform(0.045, 0.065), 0.25 / count**0.55
    for x, y in sampler.draw_positions(count, base_radius):
        radius, angle = base_radius * sampler.draw_uniform(0.8, 1.1), sampler.draw_uniform(0, 2 * math.pi)
        speed_x, speed_y, spin = (sampler.draw_uniform(-limit, limit) for limit in (0.03, 0.03, 0.12))
        new_frames = []
        for index, image in enumerate(frames):
            time = index - (frame_count - 1) / 2
            dx, dy = sampler.x - x - speed_x * time, sampler.y - y - speed_y * time
            u, v = _rotate_coordinates(dx, dy, angle + spin * time)
            distance = _compute_signed_distance(shape, u, v, radius)
            surface = (
                color * (1 - 0.7 * sampler.render_finish(finish, u, v, period)) * (0.9 - 0.13 * (dx + dy) / radius)
            )
            shadow = 0.5 * torch.exp(-distance.clamp(min=0) / 0.018)
            new_frames.append(
                torch.lerp(image * (1 - shadow), surface, (0.5 - distance / sampler.pixel_size).clamp(0, 1))
            )
        frames = torch.stack(new_frames)
    return (frames.clamp(0, 1) * 255).round().byte().movedim(1, -1)
