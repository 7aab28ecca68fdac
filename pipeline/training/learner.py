"""The optimisation step, and the state that it carries from one step to the next."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from pipeline.data.images.transforms import white_of
from pipeline.diffusion.denoiser import to_model_range
from pipeline.diffusion.losses import ScoreMatching, Weighting
from pipeline.diffusion.noise_profile import NoiseProfile
from pipeline.diffusion.randomness import row_generator
from pipeline.networks.acceleration.compilation import Compiled
from pipeline.networks.acceleration.optimise import activation_bytes, optimise_for_training
from pipeline.networks.prior import Prior, PriorConfig, storable
from pipeline.training.batch import Batch, rank_range
from pipeline.training.degraded_batch import DegradedBatch
from pipeline.training.ema import EMA, MAX_HALF_LIFE_IMAGES, ema_decay
from pipeline.training.muon import Muon, hidden_matrices

Optimiser = Literal["muon", "adam"]

WARM_UP_SHARE, MAX_WARM_UP_STEPS = 0.05, 2000
DECAY_SHARE = 0.5
LABEL_DROPOUT = 0.1
MAX_GRADIENT_NORM = 1.0
_ACTIVATIONS_SHARE, _COPIES_OF_WEIGHTS = 0.6, 6
NOISE_GROUP = 16
"""So many examples of a step share a seed, however the step is divided among workers."""


@dataclass(frozen=True)
class Hyperparameters:
    card: PriorConfig
    loss: Weighting
    steps: int
    batch_size: int
    learning_rate: float
    seed: int
    optimiser: Optimiser = "muon"
    dropout: float = 0.0
    ema_half_life: int = MAX_HALF_LIFE_IMAGES

    def rate(self, step: int) -> float:
        """The learning rate at step 1, 2, …. It warms up, holds, and then decays linearly."""
        warm_up = min(WARM_UP_SHARE * self.steps, MAX_WARM_UP_STEPS)
        return self.learning_rate * min(1, step / warm_up, (self.steps - step + 1) / (DECAY_SHARE * self.steps))


class Learner:
    """One of `workers` replicas. With more than one, torch.distributed must be set up."""

    def __init__(
        self,
        hyperparameters: Hyperparameters,
        device: torch.device,
        precision: torch.dtype,
        workers: int = 1,
        compiled: bool = False,
        notify: Callable[[str], None] = warnings.warn,
    ) -> None:
        self.hyperparameters, self._device, self._precision, self._workers = hyperparameters, device, precision, workers
        self.micro_batch_size = hyperparameters.batch_size
        """The most examples in one pass. The gradients of several passes are added up."""
        self.untrained_loss = torch.zeros((), device=device)
        """What `step` last returned, had the network's output been zero."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(hyperparameters.seed)
            self.network = hyperparameters.card.build().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # A foreign network's own dropout stays off. `step` seeds the one that the run asks for.
        self.ema = EMA(self.network.eval())
        for layer in self.network.modules():
            if isinstance(layer, torch.nn.Dropout) and hyperparameters.dropout:
                layer.train().p = hyperparameters.dropout
        if not compiled:
            optimise_for_training(self.network, device, precision)
        self._replica: Any = Compiled(self.network, notify) if compiled else self.network
        if workers > 1:
            self._replica = DistributedDataParallel(
                self._replica, broadcast_buffers=False, gradient_as_bucket_view=True
            )
        matrices = hidden_matrices(self.network) if hyperparameters.optimiser == "muon" else []
        trained = (each for each in self.network.parameters() if each.requires_grad)
        others = [each for each in trained if not any(each is matrix for matrix in matrices)]
        self._optimisers: list[torch.optim.Optimizer] = [torch.optim.Adam(others, betas=(0.9, 0.99), fused=True)]
        self._optimisers += [Muon(matrices)] if matrices else []
        self._scaler = torch.GradScaler(device.type, enabled=precision == torch.float16)
        self._loss = ScoreMatching(
            hyperparameters.card.sde,
            hyperparameters.loss,
            hyperparameters.card.prediction,
            hyperparameters.card.data.std,
        )
        self.generator = torch.Generator(device)
        """The generator of the noise. From one seed, a GPU's gives other numbers than a CPU's."""

    def noise(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Times, noise, and which labels to drop. They follow from the step, so resuming needs no generator's state."""
        size, own = (
            self.hyperparameters.batch_size,
            rank_range(self.hyperparameters.batch_size, batch.rank, self._workers),
        )
        generator = row_generator(self.hyperparameters.seed, batch.step, "train")
        # One time from each of `size` equal strata: the loss varies far more with time than with the image.
        uniform = torch.from_numpy((generator.permutation(size) + generator.random(size)) / size)
        dropped = torch.from_numpy(generator.random(size) < LABEL_DROPOUT)
        seeds, shape = generator.integers(2**63, size=size // NOISE_GROUP + 1), (NOISE_GROUP, *batch.images.shape[1:])
        groups = [
            torch.randn(shape, generator=self.generator.manual_seed(int(seed)), device=self.generator.device)
            for seed in seeds[own.start // NOISE_GROUP : (own.stop - 1) // NOISE_GROUP + 1]
        ]
        eps = torch.cat(groups)[own.start % NOISE_GROUP :][: len(batch.images)].to(self._device)
        return self.hyperparameters.card.sde.training_time(uniform[own]), eps, dropped[own]

    def _predict(self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None, *told: NoiseProfile) -> Tensor:
        """Without a foreign network's learned variance, which this loss does not train."""
        return self._replica(noisy, sigma, label, *told)[:, : self.hyperparameters.card.channels]

    def _on_device(self, values: Tensor) -> Tensor:
        return values.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else values

    def step(self, batch: Batch) -> Tensor:
        """This worker's share of the global batch's mean loss, left on the device."""
        t, eps, dropped = self.noise(batch)
        x0 = to_model_range(self._on_device(torch.from_numpy(batch.images)) / white_of(batch.images))
        classes = len(self.hyperparameters.card.classes)
        label = self._on_device(torch.from_numpy(batch.labels).masked_fill(dropped, classes)) if classes else None
        degraded = self._degraded(batch, t) if self.hyperparameters.card.noise.total() else None
        if self.hyperparameters.dropout:
            seeds = row_generator(self.hyperparameters.seed, batch.step, "dropout", batch.rank)
            torch.manual_seed(int(seeds.integers(2**63)))
        passes, total = math.ceil(len(x0) / self.micro_batch_size), x0.new_zeros(())
        for index in range(passes):
            own = rank_range(len(x0), index, passes)
            with self._replica.no_sync() if self._workers > 1 and index < passes - 1 else nullcontext():
                with self._autocast():
                    rows = x0[own], t[own], eps[own], None if label is None else label[own]
                    if degraded is None:
                        losses = self._loss(self._predict, *rows)
                    else:
                        losses = degraded.each(itemgetter(own)).losses(self._loss, self._predict, *rows)
                loss = losses.sum() / self.hyperparameters.batch_size
                # DDP averages the workers' gradients, and their shares are to be added.
                self._scaler.scale(loss * self._workers).backward()
            total += loss.detach()
        self.untrained_loss = self._loss.untrained(x0, t, eps).sum() / self.hyperparameters.batch_size
        if self._scaler.is_enabled():
            self._share_overflow()
        for optimiser in self._optimisers:
            self._scaler.unscale_(optimiser)
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM, foreach=True)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = self.hyperparameters.rate(batch.step)
            self._scaler.step(optimiser)
            optimiser.zero_grad()
        self._scaler.update()
        self.ema.update(ema_decay(batch.step, self.hyperparameters.batch_size, self.hyperparameters.ema_half_life))
        return total

    def _degraded(self, batch: Batch, t: Tensor) -> DegradedBatch:
        """Each example's damage follows from its place in the step, however the step is divided among workers."""
        card, seed = self.hyperparameters.card, self.hyperparameters.seed
        first = rank_range(self.hyperparameters.batch_size, batch.rank, self._workers).start
        generators = [row_generator(seed, batch.step, "degrade", first + index) for index in range(len(t))]
        x0 = to_model_range(torch.from_numpy(batch.images) / white_of(batch.images))
        return DegradedBatch.of(x0, card.sde.sigma(t).tolist(), card, generators).each(self._on_device)

    def _share_overflow(self) -> None:
        """The scaler skips only an optimiser whose own gradients overflowed, but clipping spreads that to all."""
        gradients = [each.grad for each in self.network.parameters() if each.grad is not None]
        zero_or_nan = 0 * torch.nn.utils.get_total_norm(gradients, math.inf, foreach=True)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["params"][0].grad += zero_or_nan

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._precision, enabled=self._precision != torch.float32)

    def examples_that_fit(self, free_bytes: int) -> int:
        """By what one example keeps for its gradient. The rest is for the optimiser and the libraries' work space."""
        card = self.hyperparameters.card
        x = torch.zeros(1, card.channels, *card.size, device=self._device)
        with self._autocast():
            each = activation_bytes(self.network, x)
        states = _COPIES_OF_WEIGHTS * sum(weight.nbytes for weight in self.network.parameters())
        return max(1, int(_ACTIVATIONS_SHARE * (free_bytes - states) / each))

    def prior(self, card: PriorConfig) -> Prior:
        """The averaged weights as they are now. They go on changing."""
        return Prior(card, self.ema.network)

    def state(self) -> dict[str, Tensor]:
        """The raw weights and the optimisers' state. With the averaged weights, that is all that resuming needs."""
        state = {f"weights/{name}": value for name, value in self.network.state_dict().items()}
        for name, parameter, optimiser in self._optimised():
            state |= {f"{key}/{name}": value for key, value in optimiser.state[parameter].items()}
        scaler = self._scaler.state_dict()
        state |= {f"scaler/{key}": torch.tensor(scaler[key]) for key in ("scale", "_growth_tracker") if scaler}
        return storable(state)

    def set_loss_scale(self, scale: float) -> None:
        """Set the factor by which fp16 scales the loss. Other precisions ignore it."""
        self._scaler.load_state_dict(self._scaler.state_dict() | {"scale": float(scale)})

    def begin_with(self, weights: Mapping[str, Tensor]) -> None:
        self.network.load_state_dict(weights)
        self.ema.network.load_state_dict(weights)

    def resume(self, state: Mapping[str, Tensor], averaged: Mapping[str, Tensor]) -> None:
        self.ema.network.load_state_dict(averaged)
        self.network.load_state_dict({name: state[f"weights/{name}"] for name in averaged})
        scaler = {
            name.removeprefix("scaler/"): value.item() for name, value in state.items() if name.startswith("scaler/")
        }
        self._scaler.load_state_dict(self._scaler.state_dict() | scaler)
        for name, parameter, optimiser in self._optimised():
            # A fused optimiser needs its moments laid out in memory as the weights are.
            keys = ("momentum",) if isinstance(optimiser, Muon) else ("exp_avg", "exp_avg_sq")
            optimiser.state[parameter] = {
                key: torch.empty_like(parameter).copy_(state[f"{key}/{name}"]) for key in keys
            }
            if f"step/{name}" in state:
                optimiser.state[parameter]["step"] = state[f"step/{name}"].to(self._device).clone()

    def _optimised(self) -> list[tuple[str, Tensor, torch.optim.Optimizer]]:
        names = {parameter: name for name, parameter in self.network.named_parameters()}
        return [(names[each], each, own) for own in self._optimisers for each in own.param_groups[0]["params"]]
