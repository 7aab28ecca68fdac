"""One Ray for all tests that need it, and a home of their own."""

import logging
import os
import socket
from pathlib import Path

import pytest

from tests.support import small_prior


@pytest.fixture(scope="session", autouse=True)
def _scratch_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # Without this file, every Ray head sends requests to cloud metadata addresses.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")))
        patch.setenv("HOME", str(home))
        patch.setenv("SCOREPIPE_HOME", str(home / "scorepipe"))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if Path("/sys/class/net/lo").exists() else "lo0")
        for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def cluster(_scratch_home):
    """Two CPUs, which two workers and Ray Data must share, and no GPU."""
    import pipeline.runtime  # noqa: F401, I001
    import ray

    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
    )
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def inline():
    """Jobs run in this process, plugins too, unless they name Ray or several workers, whether or not a Ray is up."""
    from pipeline.workflows.common.config import BatchConfig

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            BatchConfig, "chosen_engine", lambda self: "ray" if self.engine == "ray" or self.workers == 2 else "inline"
        )
        yield


@pytest.fixture(scope="session")
def prior_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prior")
    small_prior().save(folder)
    return folder


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SCOREPIPE_TEST_DATA"):
        pytest.skip("SCOREPIPE_TEST_DATA does not name a folder of real images")
    return Path(os.environ["SCOREPIPE_TEST_DATA"])


@pytest.fixture(scope="session")
def dinov2():
    from pipeline import Refused
    from pipeline.evaluation.features import DINOV2, Features

    try:
        Features(DINOV2).check()
    except Refused as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def hub_prior():
    import pipeline

    try:
        pipeline.load_prior("hf://google/ddpm-cifar10-32")
    except pipeline.Refused as error:
        pytest.skip(str(error))


@pytest.fixture
def dead_port():
    """Ours, with nothing listening."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]
