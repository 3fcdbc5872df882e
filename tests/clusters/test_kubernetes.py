"""The example's manifest, before a real kube-apiserver. There is no kubelet, so no pod runs."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import chat_server
from manyworld.serving import Pool, Replica

MANIFEST = Path(__file__).parents[2] / "examples/serving/kubernetes.yaml"
OBJECTS = list(yaml.safe_load_all(MANIFEST.read_text()))


def of_kind(*kinds):
    return [each for each in OBJECTS if each["kind"] in kinds]


def container_of(workload):
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    return container


@pytest.fixture
def kubectl(tmp_path, start_daemon, until):
    key, tokens = tmp_path / "key", tmp_path / "tokens"
    subprocess.run(["openssl", "genrsa", "-out", key], check=True)
    tokens.write_text("test,admin,1,system:masters\n")
    start_daemon("etcd", f"--data-dir={tmp_path}/etcd")
    start_daemon(
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        # It refuses to advertise loopback. Nothing dials this address.
        "--advertise-address=10.0.0.1",
        "--service-cluster-ip-range=10.1.0.0/24",
        f"--cert-dir={tmp_path}",
        f"--token-auth-file={tokens}",
        "--service-account-issuer=https://localhost",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
    )
    command = ["kubectl", "--kubeconfig=/dev/null", f"--cache-dir={tmp_path}/cache", "--token=test"]
    command += ["--server=https://127.0.0.1:6443", "--insecure-skip-tls-verify"]

    def call(*words, text=None):
        return subprocess.run([*command, *words], input=text, capture_output=True, text=True)

    until(lambda: call("get", "--raw=/readyz").returncode == 0)
    return call


def test_the_api_server_takes_it_without_a_warning_and_refuses_a_misspelling(kubectl):
    apply = ["apply", "--validate=strict", "--warnings-as-errors", "--filename=-"]
    misspelt = MANIFEST.read_text().replace("readinessProbe", "readynessProbe")
    assert "readynessProbe" in kubectl(*apply, "--dry-run=server", text=misspelt).stderr

    applied = kubectl(*apply, text=MANIFEST.read_text())
    assert (applied.returncode, applied.stderr) == (0, "")
    assert applied.stdout.count(" created") == len(OBJECTS)
    stored = yaml.safe_load(kubectl("get", "statefulsets,deployments", "--output=yaml").stdout)
    policies = [container_of(each)["imagePullPolicy"] for each in stored["items"]]
    assert policies == ["IfNotPresent"] * 3


def test_its_flags_ports_and_names_fit_each_other(monkeypatch):
    def options_of(workload):
        container = container_of(workload)
        monkeypatch.setattr(sys, "argv", ["chat_server.py", *container["args"]])
        options = chat_server.parse_options()
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert options.http == f"0.0.0.0:{ports[container[probe]['httpGet']['port']]}"
        return options

    (leaders,) = of_kind("StatefulSet")
    leader, spec = options_of(leaders), leaders["spec"]
    assert spec["template"]["spec"]["terminationGracePeriodSeconds"] > leader.timeout
    port = leader.listen.rpartition(":")[2]
    name, service = leaders["metadata"]["name"], spec["serviceName"]
    addresses = [f"{name}-{index}.{service}:{port}" for index in range(spec["replicas"])]
    stages = [options_of(each) for each in of_kind("Deployment")]
    assert [(each.stage, each.join) for each in stages] == [
        (stage, addresses) for stage in range(chat_server.STAGES)
    ]


def test_it_scales_on_metrics_that_exist():
    with Pool("127.0.0.1:0") as pool, Replica(pool.address) as replica:
        exported = {"pods": replica.metrics(), "external": pool.metrics()}
    scalers = of_kind("HorizontalPodAutoscaler")
    assert len(scalers) == chat_server.STAGES
    for metric in (each for scaler in scalers for each in scaler["spec"]["metrics"]):
        source = metric["type"].lower()
        assert f"# TYPE {metric[source]['metric']['name']} gauge" in exported[source]
