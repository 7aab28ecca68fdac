"""The Compose file as Docker reads it, and the image's recipe."""

import configparser
import json
import os
import re
import secrets
import shutil
import subprocess
import tomllib

import pytest

from tests.infra.files import DOCKERFILE, INFRA

NAMES = ("RAY_AUTH_TOKEN", "S3_SECRET_KEY", "POSTGRES_PASSWORD", "MLFLOW_PASSWORD", "MLFLOW_SECRET_KEY")
SECRETS = {name: secrets.token_hex(16) for name in NAMES}


@pytest.fixture(scope="module")
def config():
    for program in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(program[0]) and subprocess.run([*program, "version"], capture_output=True).returncode == 0:
            break
    else:
        pytest.skip("neither `docker compose` nor `docker-compose` is installed")

    def run(variables, *more):
        files = [f"--file={INFRA / name}" for name in ("compose.yaml", *more)]
        env = {"PATH": os.environ["PATH"], **variables}
        return subprocess.run([*program, *files, "config", "--format=json"], env=env, capture_output=True, text=True)

    return run


@pytest.fixture(scope="module")
def services(config):
    done = config(SECRETS)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def test_the_gpu_file_gives_the_worker_gpus(config):
    worker = json.loads(config(SECRETS, "compose.gpu.yaml").stdout)["services"]["ray-worker"]
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


@pytest.mark.parametrize("name", NAMES)
def test_nothing_starts_with_an_empty_secret(config, name):
    done = config(SECRETS | {name: ""})
    assert done.returncode != 0
    assert name in done.stderr


def test_each_secret_reaches_its_server_and_its_clients_through_the_environment_alone(services):
    holders = {name: set() for name in NAMES}
    for service, settings in services.items():
        for variable, value in settings["environment"].items():
            if re.search("PASSWORD|SECRET|TOKEN", variable):
                assert value in SECRETS.values()
            for name in (name for name in NAMES if SECRETS[name] in value):
                holders[name].add(f"{service} {variable}")
        rest = json.dumps(settings | {"environment": None})
        assert not any(secret in rest for secret in SECRETS.values())
    assert holders == {
        "RAY_AUTH_TOKEN": {"ray-head RAY_AUTH_TOKEN", "ray-worker RAY_AUTH_TOKEN"},
        "S3_SECRET_KEY": {f"{each} AWS_SECRET_ACCESS_KEY" for each in ("s3", "mlflow", "ray-head", "ray-worker")},
        "POSTGRES_PASSWORD": {"postgres POSTGRES_PASSWORD", "mlflow PGPASSWORD"},
        "MLFLOW_PASSWORD": {"mlflow MLFLOW_AUTH_ADMIN_PASSWORD", "ray-head MLFLOW_TRACKING_PASSWORD"},
        "MLFLOW_SECRET_KEY": {"mlflow MLFLOW_FLASK_SERVER_SECRET_KEY"},
    }


def test_ports_are_published_on_loopback_only(services):
    ports = {(name, port.get("host_ip")) for name, each in services.items() for port in each.get("ports", [])}
    assert ports == {("ray-head", "127.0.0.1"), ("mlflow", "127.0.0.1"), ("s3", "127.0.0.1")}
    assert not any("network_mode" in each for each in services.values())
    assert {name for name, each in services.items() if "database" in each["networks"]} == {"mlflow", "postgres"}
    assert "-ip=127.0.0.1" in services["s3"]["command"]


def test_mlflow_asks_for_a_password_and_answers_to_the_name_that_jobs_use(services):
    flags = dict(word.split("=") for word in services["mlflow"]["command"][2:])
    assert flags["--app-name"] == "basic-auth"
    host = services["ray-head"]["environment"]["MLFLOW_TRACKING_URI"].removeprefix("http://")
    assert host in flags["--allowed-hosts"].split(",")
    auth = configparser.ConfigParser()
    auth.read(INFRA.parent / services["mlflow"]["environment"]["MLFLOW_AUTH_CONFIG_PATH"])
    assert "admin_password" not in auth["mlflow"]
    assert auth["mlflow"]["default_permission"] == "NO_PERMISSIONS"
    assert auth["mlflow"]["database_uri"] == flags["--backend-store-uri"]
    assert not re.search("://[^/]*:[^/]*@", flags["--backend-store-uri"])


def test_the_image_is_pinned_not_roots_and_asks_for_rays_token():
    assert set(re.findall(r"pip install (\S+ \S+)", DOCKERFILE)) == {"--constraint constraints.txt"}
    # Kubernetes can enforce runAsNonRoot only on a number.
    assert int(re.findall(r"^USER (.*)", DOCKERFILE, re.MULTILINE)[-1]) > 0
    assert "RAY_AUTH_MODE=token" in DOCKERFILE.split()


def test_the_image_has_a_compiler_gkes_driver_path_and_every_extra_that_a_job_may_need():
    assert {"gcc", "libc6-dev"} <= set(re.search(r"apt-get install (.*?) &&", DOCKERFILE)[1].split())
    assert "/usr/local/nvidia/lib64" in re.search(r"LD_LIBRARY_PATH=(\S+)", DOCKERFILE)[1].split(":")
    extras = tomllib.loads((INFRA.parent / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.search(r"'\.\[(.*)\]'", DOCKERFILE)[1].split(",")) == extras.keys() - {"dev", "benchmarks"}
