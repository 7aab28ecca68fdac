"""Real servers on loopback, for tests and benchmarks. Only processes that were started here are ever signalled."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from pyarrow.fs import S3FileSystem

from pipeline.data.storage.location import Location
from tests.support import ROOT

BIN = Path(sys.executable).parent
NODE = "ray start --block --node-ip-address=127.0.0.1 --object-store-memory=200000000"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(ready, what, seconds=300):
    """What `ready` gives once that is true."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if found := ready():
                return found
        time.sleep(0.1)
    raise TimeoutError(f"waited in vain for {what}")


def family(process):
    """A process of ours, and all that it has started."""
    if process.poll() is not None:
        return []
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def kill_tree(process):
    """As if its machine were gone. `ray stop` would end every Ray on this one."""
    for each in family(process):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


class Servers:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        self._gcs, self._dashboard, self._tracking = free_port(), free_port(), free_port()
        self.tracking_uri = f"sqlite:///{folder}/mlflow.db"
        """Until `start_mlflow` puts a server in its place."""
        # Without this file, every Ray head sends requests to cloud metadata addresses.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {name: value for name, value in os.environ.items() if name != "SCOREPIPE_HOME"} | {
            "HOME": str(folder),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            # A killed node is missed after about 5 seconds, not 15.
            "RAY_health_check_period_ms": "1000",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "MLFLOW_MODEL_CATALOG_URI": "",
        }

    def launch(self, name, command, **options):
        with (self.folder / f"{name}.log").open("w") as log:
            options = {"cwd": self.folder, "env": self.env} | options
            self.processes[name] = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **options)
        return self.processes[name]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def until(self, name, ready):
        """Wait for something that the process `name` is to bring about."""
        wait_for(lambda: self.processes[name].poll() is not None or ready(), name)
        assert self.processes[name].poll() is None, self.log(name)

    def finish(self, name):
        """Its exit code, and what it printed."""
        return self.processes[name].wait(600), self.log(name)

    def succeeded(self, name):
        code, log = self.finish(name)
        assert code == 0, log
        return log

    def kill(self, name):
        kill_tree(self.processes[name])

    def nodes(self):
        """How many have ever joined."""
        headers = {"Authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}
        request = urllib.request.Request(f"http://127.0.0.1:{self._dashboard}/api/v0/nodes", headers=headers)
        with urllib.request.urlopen(request) as answer:
            return len((json.load(answer)["data"]["result"] or {}).get("result", ()))

    def start_head(self, cpus=1, gpus=0, more=(), env=None):
        ports = f"--port={self._gcs} --dashboard-port={self._dashboard} --ray-client-server-port={free_port()}"
        # The tests' shared Ray holds the agent's default port, and a head without its agent takes no jobs.
        ports += f" --dashboard-agent-listen-port={free_port()}"
        command = f"{NODE} --num-cpus={cpus} --num-gpus={gpus} --head {ports} --temp-dir={self.folder}"
        self.launch("head", [*command.split(), *more], env=self.env | (env or {}))
        self.until("head", self.nodes)

    def start_autoscaled_head(self, resources, most):
        """With Ray's fake autoscaler, which starts up to `most` nodes of these resources on this machine."""
        head = "f" * 51 + "0" * 5  # The id that the fake provider expects.
        # By its module, since the type `fake_multinode` needs a file of defaults that Ray's wheel lacks.
        fake = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
        provider = {
            "type": "external",
            "module": fake,
            "gcs_address": f"127.0.0.1:{self._gcs}",
            "launch_multiple": True,
        }
        provider |= {"use_node_id_as_ip": True, "disable_node_updaters": True, "disable_launch_config_check": True}
        kinds = {
            "ray.head.default": {"resources": {"CPU": 1}, "max_workers": 0},
            "gpu": {"resources": resources | {"object_store_memory": 2 * 10**8}, "min_workers": 0, "max_workers": most},
        }
        config = {
            "cluster_name": "fake",
            "provider": provider,
            "max_workers": most,
            "idle_timeout_minutes": 60,
            "upscaling_speed": 1.0,
            "head_node_type": "ray.head.default",
            "available_node_types": {name: kind | {"node_config": {}} for name, kind in kinds.items()},
            **{key: {} for key in ("auth", "docker", "file_mounts")},
            **{f"{key}_commands": [] for key in ("initialization", "setup", "head_setup", "worker_setup")},
            **{key: [] for key in ("head_start_ray_commands", "worker_start_ray_commands", "cluster_synced_files")},
        }
        (self.folder / "autoscaling.yaml").write_text(json.dumps(config))
        env = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        env |= {"RAY_CLOUD_INSTANCE_ID": head, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head}
        self.start_head(more=[f"--autoscaling-config={self.folder}/autoscaling.yaml"], env=env)

    def start_node(self, cpus=1, gpus=0, under=()):
        """`under` is a command to run it with."""
        before = self.nodes()
        joining = f"--address=127.0.0.1:{self._gcs} --dashboard-agent-listen-port={free_port()}"
        # In the head's folder, it would delete the head's copy of a submitted job's working directory.
        command = f"{NODE} --num-cpus={cpus} --num-gpus={gpus} {joining} --temp-dir={self.folder}/{before}"
        self.launch("node", [*under, *command.split()])
        self.until("node", lambda: self.nodes() > before)

    def start_mlflow(self, options="--backend-store-uri sqlite:///mlflow.db"):
        self.tracking_uri = f"http://127.0.0.1:{self._tracking}"
        self.launch("mlflow", f"mlflow server --port {self._tracking} --workers 1 {options}".split())
        self.until("mlflow", lambda: urllib.request.urlopen(f"{self.tracking_uri}/health").status == 200)

    def start_s3(self):
        """SeaweedFS, with the bucket `scorepipe`. Gives the environment that its clients need."""
        port, secret = free_port(), secrets.token_hex(16)
        clients = {
            "AWS_ACCESS_KEY_ID": "scorepipe",
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        (self.folder / "s3").mkdir()
        ports = [
            f"-{name}.port={free_port()} -{name}.port.grpc={free_port()}" for name in ("master", "volume", "filer")
        ]
        options = f"-ip=127.0.0.1 -volume.max=0 -master.volumeSizeLimitMB=64 -master.telemetry=false {' '.join(ports)}"
        gateway = f"-s3 -s3.port={port} -s3.port.grpc={free_port()} -s3.port.iceberg=0 -s3.iam=false"
        command = f"server -dir={self.folder}/s3 {options} {gateway}".split()
        self.launch("s3", [Path(os.environ["SCOREPIPE_TEST_SERVERS"], "weed"), *command], env=self.env | clients)
        keys = {"access_key": "scorepipe", "secret_key": secret, "region": "us-east-1"}
        store = S3FileSystem(endpoint_override=clients["AWS_ENDPOINT_URL"], **keys)
        self.until("s3", lambda: Location(store, "scorepipe/ready", "s3").write(b"yes") is None)
        return clients

    def drive(self, name, job, *arguments, tracking_uri=None):
        """Start a job with its driver in a process of ours."""
        env = {"RAY_ADDRESS": f"127.0.0.1:{self._gcs}", "MLFLOW_TRACKING_URI": tracking_uri or self.tracking_uri}
        return self.launch(name, [sys.executable, f"jobs/{job}.py", *map(str, arguments)], cwd=ROOT, env=self.env | env)

    def submit(self, name, job, *arguments):
        runtime = json.dumps({"env_vars": {"MLFLOW_TRACKING_URI": self.tracking_uri}})
        options = [
            "--address",
            f"http://127.0.0.1:{self._dashboard}",
            "--working-dir",
            ".",
            "--runtime-env-json",
            runtime,
        ]
        command = ["ray", "job", "submit", *options, "--", "python", f"jobs/{job}.py", *map(str, arguments)]
        return self.launch(name, command, cwd=ROOT)


@contextmanager
def servers():
    # A socket's path must be short, and pytest's folders are not.
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="sp-", ignore_cleanup_errors=True) as folder:
        started = Servers(Path(folder))
        try:
            yield started
        finally:
            for process in reversed(started.processes.values()):
                kill_tree(process)
