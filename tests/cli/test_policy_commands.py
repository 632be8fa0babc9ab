import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from sluiceway.cli.main import main
from tests.support.site import key_entry

ROOT = Path(__file__).parents[2]


def run(site, *arguments):
    return CliRunner().invoke(main, ["policy", *arguments, "--config", str(site.config_path)])


@pytest.fixture
def narrowed(site):
    rules = {
        "allow": {"models": ["fast", "gpt-4o"], "graphs": ["suport"]},
        "keys": [key_entry("bot", agent="billing")],
    }
    site.policy("acme", agents={"billing": {"allow": {"models": ["fast", "gpt-5"]}}}, **rules)
    return site


def test_check_warns_of_doubts_and_refuses_every_mistake(narrowed):
    doubted = run(narrowed, "check")
    narrowed.policy("globex", keys=[key_entry("bot")])
    narrowed.policy("initech", limit={})
    refused = run(narrowed, "check")

    assert doubted.exit_code == 0
    assert (
        "allow.graphs[0]: `suport` is not in the config" in doubted.stderr
        and "denied `gpt-5`" in doubted.stderr
    )
    assert refused.exit_code == 2
    assert "also a key of `acme`" in refused.stderr and "Did you mean `limits`?" in refused.stderr


def test_check_warns_of_an_unbound_agent_a_graph_that_will_be_denied_and_a_short_admin_token(site):
    inner = {"model": "fast", "members": {"deep": {"description": "d", "model": "gpt-4o"}}}
    members = {"nested": {"description": "d", "supervisor": inner}}
    site.configure(graphs={"team": {"supervisor": {"model": "fast", "members": members}}})
    assert run(site, "check").stderr == ""

    site.configure(admin_token="admin")
    site.policy(
        "acme", allow={"models": ["fast"], "graphs": ["team"]}, keys=[key_entry("bot", agent="biling")]
    )

    unbound, denied, short = json.loads(run(site, "check", "--json").stdout)["warnings"]
    assert "`biling` has no rules" in unbound and "can be guessed" in short
    assert "the graph `team` may need to use the model `gpt-4o`" in denied


@pytest.mark.parametrize(
    ("allowed", "skipped"),
    [
        (["smart"], ["`smart` cannot fall back to `spare`", "`smart` cannot fall back to `large`"]),
        (["s*"], ["`smart` cannot fall back to `large`"]),
        (["gpt-4o"], ["`gpt-*` cannot fall back to `spare`"]),
        (["gpt-own", "large"], []),
        (["*"], []),
    ],
)
def test_check_warns_of_a_fallback_that_would_be_skipped(site, allowed, skipped):
    plain = {"upstream": "main"}
    smart = plain | {"fallbacks": ["spare"], "context_fallbacks": ["large"]}
    models = dict.fromkeys(("spare", "large", "gpt-own"), plain)
    site.configure(models=models | {"smart": smart, "gpt-*": plain | {"fallbacks": ["spare"]}})
    site.policy("acme", allow={"models": allowed})

    warnings = json.loads(run(site, "check", "--json").stdout)["warnings"]

    assert [
        each.split("allow.models: ")[1].split(",")[0] for each in warnings if "acme.yaml" in each
    ] == skipped


def test_check_warns_of_a_rate_that_is_upside_down(site):
    site.policy("acme", billing={"currency": "CNY", "rate": "0.14"})
    site.policy("globex", billing={"currency": "EUR", "rate": "0.9"})

    [warning] = json.loads(run(site, "check", "--json").stdout)["warnings"]

    assert "a US dollar is 0.14 CNY. Did you mean 7.14?" in warning


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (
            "admin_token: os.environ/MASTER",
            'admin_token: this does not read the variable. To read it, write "${MASTER}"',
        ),
        ("metrics_token: $METRICS_TOKEN", 'write "${METRICS_TOKEN}"'),
        ("model_list: [{model_name: smart}]", "for LiteLLM. docs/start/from-litellm.md"),
    ],
)
def test_a_config_in_another_programs_words_is_refused(site, line, said):
    site.config_path.write_text(f"{line}\n")

    refused = run(site, "check")

    assert refused.exit_code == 2 and said in refused.stderr


def test_explain_names_the_deciding_rule_and_its_line(narrowed):
    told = json.loads(run(narrowed, "explain", "acme", "--key", "bot", "--model", "gpt-4o", "--json").stdout)

    path, line = told["at"].rsplit(":", 1)
    assert (told["allowed"], told["rule"]) == (False, "agents.billing.allow.models")
    assert Path(path).read_text().splitlines()[int(line) - 1].strip() == "- fast"
    assert "Denied by allow.agents, which" in run(narrowed, "explain", "acme", "--call-agent", "x").stdout
    assert [run(narrowed, "explain", *each).exit_code for each in (["acme"], ["acem", "--model", "x"])] == [
        2,
        2,
    ]


def test_expectations_gate(narrowed):
    file = narrowed.folder / "policies" / "acme.test.yaml"
    assert run(narrowed, "test").exit_code == 2

    file.write_text(
        "- {tenant: acme, model: gpt-4o, expect: allow}\n"
        "- {tenant: acme, agent: billing, model: gpt-4o, expect: deny}"
    )
    assert (run(narrowed, "test").exit_code, run(narrowed, "check").exit_code) == (0, 0)

    narrowed.policy("acme")
    failed = run(narrowed, "test")
    assert (
        failed.exit_code,
        "acme.test.yaml:2: expected deny, but got allow by allow.models." in failed.stdout,
    ) == (1, True)


@pytest.mark.parametrize("kind", ["policy", "config", "policy-test"])
def test_the_published_schema_is_the_current_one(site, kind):
    published = json.loads((ROOT / "docs" / "schemas" / f"{kind}.json").read_text())

    assert json.loads(run(site, "schema", kind).stdout) == published, "run: make docs"


def test_the_schemas_accept_real_files_and_reject_a_typo(site):
    site.policy("acme", budget={"run": 0.25, "month": 500}, pii={"upstream": "mask"})
    for kind, path in (("config", site.config_path), ("policy", site.folder / "policies" / "acme.yaml")):
        schema, content = json.loads(run(site, "schema", kind).stdout), yaml.safe_load(path.read_text())

        jsonschema.validate(content, schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(content | {"budgit": {}}, schema)
