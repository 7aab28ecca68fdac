"""Solvers. Each works with every denoiser, process, operator and noise model."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

# Importing a solver registers its kind, and --help lists the kinds in that order.
# isort: off
from pipeline.inverse.solvers.base import Solver
from pipeline.inverse.solvers.auto.solver import Auto
from pipeline.inverse.solvers.dps import DPS
from pipeline.inverse.solvers.diffpir import DiffPIR
from pipeline.inverse.solvers.daps import DAPS
from pipeline.inverse.solvers.sde import ConditionalSDE

# isort: on
from pipeline.settings import default_kind


def _imply_dps(value: Any) -> Any:
    """Choose DPS for settings that name no kind, but have a key that DPS has and `auto` lacks."""
    if isinstance(value, Mapping) and value.keys() & (DPS.model_fields.keys() - Auto.model_fields.keys()):
        return {"kind": "dps", **value}
    return value


# Validators that come before run from the last to the first.
AnySolver = Annotated[
    SerializeAsAny[Solver],
    BeforeValidator(Solver.parse),
    default_kind("auto"),
    BeforeValidator(_imply_dps),
]

__all__ = ["DAPS", "DPS", "AnySolver", "Auto", "ConditionalSDE", "DiffPIR", "Solver"]
