"""The public `load_prior`: it adds MLflow and object stores to the sources of `networks.loading`."""

import os
from pathlib import Path

from pipeline.errors import Refused
from pipeline.networks import loading
from pipeline.networks.prior import Prior


def load_prior(source: str | Path) -> Prior:
    """Load `builtin:photo`, a folder, a checkpoint file, `hf://owner/repo`, `models:/name@alias`, `runs:/RUN/step-N`,
    or a prior folder on object storage. Only `models:/` and `runs:/` import MLflow.
    """
    if not isinstance(source, str | os.PathLike):
        raise Refused(
            f"load_prior was given a {type(source).__name__}. Give a folder, or a name such as builtin:photo."
        )
    text = os.fspath(source)
    if text.startswith(("models:", "runs:")) or ("://" in text and not text.lower().startswith("hf://")):
        from pipeline.runtime.tracking import registry

        return registry.pin(text).prior
    return loading.load_prior(text)
