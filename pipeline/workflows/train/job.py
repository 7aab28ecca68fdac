"""Fit a prior to images, and register it."""

import time

from pipeline.errors import Refused
from pipeline.runtime.console import log
from pipeline.training import holdout
from pipeline.training.dataset_index import index_dataset
from pipeline.workflows.common.config import started
from pipeline.workflows.train.config import TrainConfig
from pipeline.workflows.train.recipe import conflicting_keys, known_range, pin_init
from pipeline.workflows.train.session import TrainingSession, TrainSummary, find_external


def train(config: TrainConfig) -> TrainSummary:
    """Fit a prior to images on Ray, and register it in MLflow. A rerun resumes from the last checkpoint."""
    began = time.monotonic()
    with started(config) as cluster:
        init = pin_init(config)
        if init and (conflicts := conflicting_keys(config, init.prior.card)):
            raise Refused(f"init is {init.uri}, which brings its own {' and '.join(conflicts)}. Leave out the latter.")
        apart = find_external(config.validation, "validation")
        session = TrainingSession(config, cluster, {"validation": apart.root / apart.chunks[0].name} if apart else {})
        images = session.index_dataset(config, init, known_range(config, init))
        if apart:
            for note in apart.notes:
                log(note)
            held_out = index_dataset(apart, False, session.plan.cores, units=images.units)
            images = holdout.apart_from(images, held_out)
            if not len(images):
                raise Refused(f"validation {apart.root} holds every image of input. Give other images, or a fraction.")
        else:
            images, held_out = holdout.for_validation(
                images, None if config.validation is None else float(config.validation)
            )
        return session.train(config, images, held_out, init, began)
