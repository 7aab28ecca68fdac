"""The manifests, against KubeRay's own schemas and the promises of docs/deployment.md."""

import copy
import gzip
import os
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft4Validator

from tests.infra.files import DOCKERFILE, OBJECTS, objects, under
from tests.support import ROOT

RAY_JOBS = objects("RayJob")
each_job = pytest.mark.parametrize("name", ["train", "restore", "retrain-template"])


def closed(schema):
    """Kubernetes knows only the fields that a schema lists, whereas JSON Schema allows any other."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(each) for name, each in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    if "items" in schema:
        schema["items"] = closed(schema["items"])
    return schema


@pytest.fixture(scope="module")
def schema():
    if not os.environ.get("SCOREPIPE_TEST_CRDS"):
        pytest.skip("SCOREPIPE_TEST_CRDS does not name a folder that holds KubeRay's ray.io_rayjobs.yaml[.gz]")
    (path,) = Path(os.environ["SCOREPIPE_TEST_CRDS"]).glob("ray.io_rayjobs.yaml*")
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    versions = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["spec"]["versions"]
    return closed(next(each for each in versions if each["name"] == "v1")["schema"]["openAPIV3Schema"])


def faults(value, schema):
    return [error.message for error in Draft4Validator(schema).iter_errors(value)]


@each_job
def test_rayjob_fits_kuberays_schema(name, schema):
    assert RAY_JOBS[name]["apiVersion"] == "ray.io/v1"
    assert faults(RAY_JOBS[name], schema) == []


def test_the_cronjobs_pod_fits_the_schema_of_a_pod(schema):
    (pod,) = under("template", objects("CronJob"))
    assert faults(pod, schema["properties"]["spec"]["properties"]["submitterPodTemplate"]) == []


@pytest.mark.parametrize(
    ("parent", "key", "value", "fault"),
    [
        ("spec", "shutdownAfterJobFinished", True, "'shutdownAfterJobFinished' was unexpected"),
        ("preStop", "command", ["true"], "'command' was unexpected"),
        ("authOptions", "mode", "password", "'password' is not one of"),
        ("rayStartParams", "num-cpus", 2, "2 is not of type 'string'"),
    ],
)
def test_the_schema_check_finds_a_mistake(schema, parent, key, value, fault):
    job = copy.deepcopy(RAY_JOBS["train"])
    next(under(parent, job))[key] = value
    (found,) = faults(job, schema)
    assert fault in found


@each_job
def test_cluster_asks_for_a_token_scales_gpus_from_zero_and_goes_away(name):
    spec = RAY_JOBS[name]["spec"]
    cluster = spec["rayClusterSpec"]
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    assert cluster["authOptions"] == {"mode": "token"}
    assert (cluster["enableInTreeAutoscaling"], cluster["autoscalerOptions"]["version"]) == (True, "v2")
    (group,) = cluster["workerGroupSpecs"]
    assert group["minReplicas"] == 0 < group["maxReplicas"]
    assert next(under("limits", group))["nvidia.com/gpu"] == {"train": 4, "restore": 1, "retrain-template": 2}[name]
    assert spec["shutdownAfterJobFinishes"]
    assert spec["backoffLimit"] > 0


@each_job
def test_head_and_workers_outlast_a_last_checkpoint(name):
    head, worker = (template["spec"] for template in under("template", RAY_JOBS[name]))
    assert next(under("command", head)) == ["python", "infra/stop_drivers.py"]
    assert not list(under("preStop", worker)), "it would delay the SIGTERM at which Ray drains the node"
    seconds = re.search(r"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=(\d+)", DOCKERFILE)[1]
    assert 60 <= int(seconds) < min(pod["terminationGracePeriodSeconds"] for pod in (head, worker))


@each_job
def test_the_job_asks_for_the_workers_that_its_cluster_can_add(name):
    job = RAY_JOBS[name]["spec"]
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    workers, cores = group["maxReplicas"] * limits["nvidia.com/gpu"], limits["cpu"] // limits["nvidia.com/gpu"]
    assert f"device=cuda autoscale=true workers={workers} worker_cores={cores} " in job["entrypoint"]


def test_every_container_is_unprivileged_and_runs_the_same_image():
    containers = [each for pod in under("containers", OBJECTS) for each in pod]
    assert {each["image"] for each in containers} == {"scorepipe:cuda"}
    for each in [*containers, *under("autoscalerOptions", OBJECTS)]:
        context = each["securityContext"]
        assert (context["runAsNonRoot"], context["allowPrivilegeEscalation"]) == (True, False)


def test_secrets_are_only_referred_to():
    assert not objects("Secret")
    assert not [*under("env", OBJECTS), *under("runtimeEnvYAML", OBJECTS)]
    assert {each["name"] for each in under("secretRef", OBJECTS)} == {"s3", "mlflow"}
    settings = str([*under("data", OBJECTS), *under("entrypoint", OBJECTS)])
    assert not re.search(r"password|secret|token|://[^/]*:[^/]*@", settings, re.IGNORECASE)


def test_only_the_namespace_and_the_operator_reach_a_pod():
    assert {each["metadata"]["namespace"] for each in OBJECTS if each["kind"] != "Namespace"} == {"scorepipe"}
    assert set(under("serviceType", OBJECTS)) == {"ClusterIP"}
    assert not objects("Service") | objects("Ingress")
    assert not [value for key in ("enableIngress", "hostNetwork", "hostPort") for value in under(key, OBJECTS)]
    (policy,) = (each["spec"] for each in objects("NetworkPolicy").values())
    assert (policy["podSelector"], policy["policyTypes"]) == ({}, ["Ingress"])
    neighbours, operator = policy["ingress"]
    assert neighbours["from"] == [{"podSelector": {}}]
    # As two items of the list, the selectors would each admit pods by themselves.
    (source,) = operator["from"]
    assert source["namespaceSelector"]["matchLabels"]
    assert source["podSelector"]["matchLabels"]
    assert operator["ports"] == [{"port": 8265}]


def test_the_schedule_forbids_overlap_and_names_a_suspended_template():
    (cron,) = objects("CronJob").values()
    assert cron["spec"]["concurrencyPolicy"] == "Forbid"
    (pod,) = (template["spec"] for template in under("template", cron))
    assert pod["containers"][0]["command"] == ["python", "infra/run_rayjob.py", "retrain"]
    assert [name for name, job in RAY_JOBS.items() if job["spec"].get("suspend")] == ["retrain-template"]
    (binding,) = objects("RoleBinding").values()
    assert [each["name"] for each in binding["subjects"]] == [pod["serviceAccountName"]] == [*objects("ServiceAccount")]
    rules = objects("Role")[binding["roleRef"]["name"]]["rules"]
    assert {resource for rule in rules for resource in rule["resources"]} == {"rayjobs"}
    assert [rule["verbs"] for rule in rules if "resourceNames" not in rule] == [["create"]]
