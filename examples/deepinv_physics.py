"""Any physics of deepinv as an operator: `plugins=[examples.deepinv_physics] operator.kind=fan_beam`."""

import copy
import functools
from abc import abstractmethod
from typing import Literal

import deepinv
import torch
from pydantic import Field

from pipeline.inverse.operators import Operator


class DeepinvPhysics(Operator):
    """Subclass this with a `kind` and a `physics`. Its `columns` reach `physics.A` as keywords, such as `mask`."""

    @abstractmethod
    def physics(self, x_shape, device):
        """The deepinv physics for images of this shape. It must be the same on every worker, so seed any randomness."""

    def __call__(self, x, tensors):
        physics, own = self.built(x.shape[1:], x.device), {name: tensors[name] for name in self.needs()}
        # A stores its keywords, which must not reach the next batch. Unlike physics(x), it adds no noise.
        y = (copy.deepcopy(physics) if own else physics).A(x.contiguous(), **own)
        return torch.view_as_real(y) if y.is_complex() else y

    @functools.lru_cache(maxsize=4)  # noqa: B019
    def built(self, x_shape, device):
        return self.physics(tuple(x_shape), device)


class FanBeam(DeepinvPhysics):
    """Fan-beam CT over a full turn, in deepinv's default geometry."""

    kind: Literal["fan_beam"] = "fan_beam"
    views: int = Field(60, ge=1, le=4096, description="How many views, evenly spaced over 360°.")

    def physics(self, x_shape, device):
        angles = torch.arange(self.views) * 360 / self.views
        return deepinv.physics.Tomography(angles, x_shape[-1], fan_beam=True, normalize=False, device=device)
