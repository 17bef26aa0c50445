"""What can be checked of the deployment files with no Docker engine and no cluster."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import httpx
import pytest
import yaml

from latentwatch_service.monitoring.remedies import Kind
from latentwatch_service.storage import private_redis
from tests.records import FAULTY
from tests.rig import ROOT, Service, wait_for

PROMETHEUS = ROOT / "deploy" / "prometheus"
TOKEN = "api-secret-9d27b1c04e"
SECRETS = dict.fromkeys(["REDIS_PASSWORD", "LATENTWATCH_API_TOKEN", "LATENTWATCH_ADMIN_TOKEN"], "x")


tool = private_redis.fetch_server
needs_prometheus = pytest.mark.skipif(
    not (shutil.which("promtool") or os.environ.get("CI")), reason="Prometheus is not on PATH"
)


@needs_prometheus
def test_promtool_passes_the_alert_rules():
    for arguments in (["check", "config", "prometheus.yml"], ["test", "rules", "alerts.test.yml"]):
        result = subprocess.run(
            ["promtool", *arguments], cwd=PROMETHEUS, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr


@needs_prometheus
def test_every_kind_of_problem_raises_one_alert(tmp_path):
    series = [
        f'latentwatch_problem{{detector="pumps", kind="{kind}"}}' for kind in Kind.__members__
    ]
    check = {
        "expr": 'count by (kind) (ALERTS{alertstate="firing", severity=~"warning|critical"})',
        "eval_time": "3m",  # an event stays listed for five
        "exp_samples": [{"labels": f'{{kind="{x}"}}', "value": 1} for x in Kind.__members__],
    }
    test = {
        "interval": "1m",
        "input_series": [{"series": one, "values": "1x4"} for one in series],
        "promql_expr_test": [check],
    }
    file = tmp_path / "test.yml"
    file.write_text(yaml.dump({"rule_files": [str(PROMETHEUS / "alerts.yml")], "tests": [test]}))
    result = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for named in re.findall(r'kind[=!]~?"(.*?)"', (PROMETHEUS / "alerts.yml").read_text()):
        for pattern in named.split("|"):
            assert any(re.fullmatch(pattern, kind) for kind in Kind.__members__), pattern


@needs_prometheus
def test_prometheus_scrapes_every_metric_that_the_deployment_files_use(service, redis, tmp_path):
    job = {
        "job_name": "latentwatch",
        "static_configs": [{"targets": [f"127.0.0.1:{service.port}"]}],
    }
    settings = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(yaml.dump(settings))
    files = [path for path in (ROOT / "deploy").rglob("*") if path.is_file()]
    used = {name for path in files for name in re.findall(r"latentwatch_\w+", path.read_text())}
    redis.client.delete(service.key("pulse"))  # other tests' records would dilute the drift

    def drifts():
        service.client.send([FAULTY] * 200)  # each second has only room for so many samples
        return (service.status()["drift"] or {}).get("sensors")

    wait_for(drifts)
    address = f"127.0.0.1:{private_redis.free_port()}"
    server = private_redis.launch(
        [
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        ],
        tmp_path,
    )

    def scraped():
        reply = httpx.get(f"http://{address}/api/v1/query", params={"query": '{detector="shared"}'})
        return reply.is_success and reply.json()["data"]["result"]

    try:
        values = {one["metric"]["__name__"]: float(one["value"][1]) for one in wait_for(scraped)}
        panels = json.loads((ROOT / "deploy" / "grafana.json").read_text())["panels"]
        for query in (target["expr"] for panel in panels for target in panel["targets"]):
            query = query.replace("$detector", "shared").replace("$__rate_interval", "1m")
            assert httpx.get(f"http://{address}/api/v1/query", params={"query": query}).is_success
    finally:
        private_redis.stop(server)
    assert used <= values.keys()
    assert values["latentwatch_anomalies_total"] >= 1


@pytest.mark.parametrize("overlay", ["base", "gpu", "autoscale"])
def test_the_kubernetes_overlays_build(overlay):
    built = subprocess.check_output(
        [tool("kustomize", "5.*"), "build", ROOT / "deploy/kubernetes" / overlay]
    )
    objects = {one["kind"]: one for one in yaml.safe_load_all(built)}
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert pod["securityContext"]["runAsNonRoot"]
    assert container["readinessProbe"]["httpGet"]["path"] == "/readyz"
    assert container["image"].endswith(":cuda" if overlay == "gpu" else ":cpu")
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == (overlay == "gpu")
    assert ("ScaledObject" in objects) == (overlay == "autoscale")
    if overlay == "gpu":  # a rollout needs no spare GPU
        rollout = objects["Deployment"]["spec"]["strategy"]["rollingUpdate"]
        assert rollout == {"maxSurge": 0, "maxUnavailable": 1}
    if overlay == "autoscale":
        [trigger] = objects["ScaledObject"]["spec"]["triggers"]
        assert re.match(r"http://[\w-]+\.[\w-]+\.svc:", trigger["metadata"]["serverAddress"])


def test_the_health_check_ignores_http_proxy(service):
    dockerfile = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    _, *arguments = json.loads(re.search(r"HEALTHCHECK .* CMD (.*)", dockerfile)[1])
    env = {"http_proxy": f"http://127.0.0.1:{private_redis.free_port()}"}
    env["LATENTWATCH_HTTP_PORT"] = str(service.port)
    subprocess.run([sys.executable, *arguments], env=env, check=True)


def test_the_collectors_recipes_are_let_in_by_a_service_with_a_token(redis, name):
    page = (ROOT / "docs" / "senders.md").read_text().replace("${LATENTWATCH_API_TOKEN}", TOKEN)
    telegraf = tomllib.loads("".join(re.findall(r"```toml\n(.*?)```", page, re.S)))
    redpanda = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    assert telegraf["agent"]["interval"]
    assert all(telegraf["inputs"][f"{x}_consumer"][0]["json_time_key"] for x in ("mqtt", "kafka"))
    lines = "\n".join(json.dumps(FAULTY | {"asset": asset}) for asset in "abcd")
    with Service(redis, "--api-token", TOKEN, "--partitions", 4, name=name) as service:
        for output in (telegraf["outputs"]["http"][0], redpanda["output"]["http_client"]):
            reply = service.post(httpx.URL(output["url"]).path, lines, headers=output["headers"])
            assert reply.json()["accepted"] == 4


def test_compose_needs_its_secrets_and_the_override_reserves_a_gpu():
    files = ["-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml", "--env-file", os.devnull]
    command = [tool("docker-compose", "2.*"), *files, "config"]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode != 0
    services = yaml.safe_load(subprocess.check_output(command, cwd=ROOT, env=os.environ | SECRETS))[
        "services"
    ]
    assert services["latentwatch"]["build"]["target"] == "cuda"
    assert services["latentwatch"]["deploy"]["resources"]["reservations"]["devices"]
    assert {port["host_ip"] for one in services.values() for port in one["ports"]} == {"127.0.0.1"}
