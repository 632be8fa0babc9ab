"""The files under grafana/, as far as they can be checked without Grafana or Docker."""

import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from grafana.__main__ import FOLDER, generate
from sluiceway.metering.telemetry.metrics import Metrics
from tests.support.environment import program

ROOT = Path(__file__).parents[2]
PROMETHEUS = ROOT / "grafana" / "prometheus"


def read(path):
    return yaml.safe_load((ROOT / "grafana" / path).read_text())


def test_the_committed_dashboards_are_what_the_code_generates():
    committed = {path.name: path.read_text() for path in FOLDER.iterdir()}
    assert committed == generate(), "run `python -m grafana`"


@pytest.mark.parametrize("name", sorted(generate()))
def test_panels_have_units_follow_the_variables_and_fill_the_grid(name):
    board = json.loads((FOLDER / name).read_text())
    assert [each["name"] for each in board["templating"]["list"]] == ["datasource", "tenant"]
    by_tenant = [family.name for family in Metrics().families if "tenant" in family.labels]
    cells = []
    for panel in board["panels"]:
        at = panel["gridPos"]
        cells += [(at["x"] + x, at["y"] + y) for x in range(at["w"]) for y in range(at["h"])]
        for target in panel.get("targets", ()):
            assert panel["fieldConfig"]["defaults"]["unit"]
            assert panel["datasource"]["uid"] == target["datasource"]["uid"] == "${datasource}"
            for metric in by_tenant:
                assert target["expr"].count(metric) == target["expr"].count(f'{metric}{{tenant=~"$tenant"')
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]


@pytest.mark.parametrize(
    "arguments",
    ["check config --syntax-only prometheus.yml", "check rules alerts.yml", "test rules alerts.test.yml"],
)
def test_promtool(arguments):
    done = subprocess.run([program("promtool"), *arguments.split()], cwd=PROMETHEUS, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_every_alert_is_tested_and_uses_real_metrics():
    rules = [rule for group in read("prometheus/alerts.yml")["groups"] for rule in group["rules"]]
    cases = [case for test in read("prometheus/alerts.test.yml")["tests"] for case in test["alert_rule_test"]]
    fired = {case["alertname"] for case in cases if case.get("exp_alerts")}
    assert {rule["alert"] for rule in rules} == fired
    labels = {family.name: set(family.labels) for family in Metrics().families}
    for rule in rules:
        for metric, matchers in re.findall(r"(sluiceway_\w+)(\{.*?\})?", rule["expr"]):
            assert set(re.findall(r"(\w+)[=!]", matchers)) <= labels[metric]


def test_the_compose_file_agrees_with_the_files_that_it_mounts():
    compose = read("compose.yaml")
    prometheus, grafana = compose["services"]["prometheus"], compose["services"]["grafana"]
    (job,) = read("prometheus/prometheus.yml")["scrape_configs"]
    (source,) = read("provisioning/datasources/prometheus.yaml")["datasources"]
    (provider,) = read("provisioning/dashboards/sluiceway.yaml")["providers"]
    ports = {name: service["ports"][0].split(":") for name, service in compose["services"].items()}
    assert {host for host, _, _ in ports.values()} == {"127.0.0.1"}
    assert job["static_configs"] == [{"targets": [f"sluiceway:{ports['sluiceway'][2]}"]}]
    assert job["authorization"]["credentials_file"] == f"/run/secrets/{prometheus['secrets'][0]}"
    assert source["url"] == f"http://prometheus:{ports['prometheus'][2]}"
    assert f"./dashboards:{provider['options']['path']}:ro" in grafana["volumes"]


def test_the_image_is_given_all_that_the_wheel_is_built_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {path.split("/")[0] for path in project["tool"]["hatch"]["build"]["only-include"]}
    given = set(re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.M))
    assert needed | {project["project"]["readme"], "pyproject.toml", "uv.lock"} <= given
