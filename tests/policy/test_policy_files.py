"""Policy files as people write and save them."""

from decimal import Decimal

import pytest

from sluiceway.policy.decisions import decide, matches
from sluiceway.policy.identity import key_digest
from sluiceway.policy.keys import add_key
from sluiceway.policy.registry import PolicyFolder
from sluiceway.store.errors import SluicewayError

DIGEST = "1234e5" + "7" * 58
CLEAN = f"""\
tenant: acme
keys:
  - {{name: web, sha256: {DIGEST}, approver: true}}
allow: {{models: ["*"], graphs: [客服]}}
budget: {{month: 500, run: 0.10}}
limits: {{requests_per_minute: 600}}
"""


def load(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return {tenant: loaded.policy for tenant, loaded in PolicyFolder(folder).check().by_tenant.items()}


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("500", '"500"')
        .replace("0.10", "'0.1'")
        .replace("600", '"600"')
        .replace("true", '"True"'),
        CLEAN.replace("500", "500.00").replace("600", "6e2").replace("true", "yes"),
        "---\n# Acme\n\n" + CLEAN.replace("\n", "  \n") + "state:\nagents:\n",
    ],
)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, saved):
    clean = load(tmp_path, acme=CLEAN)

    assert load(tmp_path, acme=saved) == clean
    assert (clean["acme"].budget.run, clean["acme"].keys[0].sha256) == (Decimal("0.1"), DIGEST)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("budget", "budgit"), "acme.yaml:5: unknown key `budgit`. Did you mean `budget`?"),
        (CLEAN.replace("models", "Model"), "acme.yaml:4: allow: unknown key `Model`. Did you mean `models`?"),
        (CLEAN.replace("500", "$500"), "acme.yaml:5: budget.month: expected a number"),
        (CLEAN.replace("500", "-1"), "acme.yaml:5: budget.month: expected a number"),
        (CLEAN.replace("500", "1,500"), "acme.yaml:5: budget: unknown key `500`. Write numbers with no"),
        (CLEAN.replace("month: ", "month:"), "unknown key `month:500`. Put an ASCII `:` and a space"),
        (CLEAN.replace("500", ""), "acme.yaml:5: budget.month: the amount is missing."),
        (CLEAN.replace("500", "1e9"), "acme.yaml:5: budget: a budget can be at most"),
        (CLEAN.replace("600", "1.5"), "acme.yaml:6: limits.requests_per_minute: expected a whole number"),
        (CLEAN.replace('["*"]', "fast"), "acme.yaml:4: allow.models: expected a list"),
        (CLEAN.replace('"*"', "*"), "Put quotes around values that hold `*`"),
        (CLEAN.replace("  - ", "\t- "), "Indent with spaces, not tabs."),
        (CLEAN.replace("tenant: acme", "tenant:\u00a0acme"), "non-breaking space"),
        (f"```yaml\n{CLEAN}```\n", "Remove the ``` lines"),
        (CLEAN.replace("budget: ", "budget："), "not full-width ones"),
        (CLEAN.replace(DIGEST, "sw-the-key-itself"), "acme.yaml:3: keys[0]: `sha256` must be"),
        (CLEAN + "budget: {day: 1}\n", "acme.yaml:7: `budget` is given twice."),
        (
            CLEAN + "pii: {upstream: reversable}\n",
            "acme.yaml:7: pii.upstream: `reversable` is not a choice. Did you",
        ),
        (CLEAN + "agents: {a: {allow: {tools: }}}\n", "acme.yaml:7: agents.a.allow.tools: expected a list"),
        (CLEAN + 'agents: {"*": {allow: {models: []}}}\n', "`agents` takes exact names"),
        (CLEAN.replace("name: web", "name: web, agent: a"), "keys[0]: an agent's key cannot have"),
        (CLEAN.replace("approver", "agent: a, console"), "keys[0]: an agent's key cannot have"),
        (
            CLEAN.replace("keys:\n", f"keys:\n  - {{name: web, sha256: {'a' * 64}, agent: a}}\n"),
            "the keys named `web` must have the same `agent`",
        ),
        (CLEAN + "extends: gold\n", "acme.yaml:7: extends: there is no _gold.yaml."),
        (CLEAN.replace("tenant: acme\n", ""), "acme.yaml:1: `tenant` is missing."),
        (
            CLEAN.replace("acme", "${NOT_SET_ANYWHERE}"),
            "the environment variable NOT_SET_ANYWHERE is not set",
        ),
        (CLEAN.encode("utf-16"), "acme.yaml:1: this is not UTF-8 text."),
        (CLEAN.encode("gbk"), "acme.yaml:4: this is not UTF-8 text."),
        ("", "acme.yaml:1: the file is empty."),
    ],
)
def test_a_mistake_names_its_line_and_its_cause(tmp_path, text, message):
    with pytest.raises(SluicewayError) as refused:
        load(tmp_path, acme=text)

    assert message in str(refused.value)


def test_two_files_cannot_share_a_key_or_a_tenant(tmp_path):
    with pytest.raises(SluicewayError, match=r"globex.yaml:3: keys\[0\]: this key is also a key of `acme`"):
        load(tmp_path, acme=CLEAN, globex=CLEAN.replace("acme", "globex").replace("e5", "E5"))
    with pytest.raises(SluicewayError, match=r"globex.yaml:1: tenant: `acme` is already the tenant of"):
        load(tmp_path, globex="tenant: acme")


def test_defaults_and_plans_fill_in_what_a_tenant_leaves_out(tmp_path):
    policies = load(
        tmp_path,
        _defaults="allow: {models: [fast], graphs: [support]}\nbudget: {day: 5, month: 50}",
        _gold="budget: {month: 900}",
        plain="tenant: no",
        rich="tenant: 007\nextends: gold\nallow: {models: [smart]}\nbudget: {day: null}",
    )

    plain, rich = policies["no"], policies["007"]
    assert (plain.allow.models, plain.budget.day, plain.budget.month) == (("fast",), 5, 50)
    assert (rich.allow.models, rich.allow.graphs, rich.budget.day, rich.budget.month) == (
        ("smart",),
        ("support",),
        None,
        900,
    )
    with pytest.raises(SluicewayError, match=r"_defaults.yaml:1: keys: this belongs in a tenant's own file"):
        load(tmp_path, _defaults="keys: []")


def test_half_a_save_is_not_applied(tmp_path):
    load(tmp_path, acme=CLEAN, _defaults="budget: {day: 5}")
    folder = PolicyFolder(tmp_path)
    folder.load()

    for name, text in (
        ("acme", "tenant: acme\n"),
        ("acme", CLEAN + "mode: observe"),
        ("_defaults", "budget: {day: 6}"),
    ):
        (tmp_path / f"{name}.yaml").write_text(text)
        folder.reload()
        assert folder.policies.by_tenant["acme"].policy.budget.month == 500
    folder.reload()

    policy = folder.policies.by_tenant["acme"].policy
    assert (policy.mode, policy.budget.day) == ("observe", 6)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "# Acme\ntenant: acme  # ours\n",
        "tenant: acme\nkeys:\nmode: observe\n",
        "tenant: acme\nkeys: []\n",
        f"tenant: acme\nkeys:\n- name: web\n  sha256: {DIGEST}\n",
        f'{{"tenant": "acme", "keys": [{{"name": "web", "sha256": "{DIGEST}"}}]}}',
        '{"tenant": "acme"}',
    ],
)
def test_a_new_key_is_added_and_nothing_else_changes(tmp_path, text):
    before = load(tmp_path, acme=text)["acme"]

    key, path = add_key(tmp_path, "acme", agent="客服: 1", approver=False, expires="2030-01-01")

    after = load(tmp_path)["acme"]
    assert (after.keys[0].sha256, after.keys[0].agent, after.keys[0].expires.year) == (
        key_digest(key),
        "客服: 1",
        2030,
    )
    assert (after.keys[1:], after.allow, after.mode) == (before.keys, before.allow, before.mode)
    assert path.read_text().count("#") == text.count("#")


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("gpt-4*", "gpt-4o", True),
        ("gpt-4*", "my-gpt-4o", False),
        ("a*a", "a", False),
        ("[ab]?", "a1", False),
        ("*b*", "abc", True),
    ],
)
def test_only_a_star_is_special_in_a_name(pattern, name, expected):
    assert matches((pattern,), name) is expected


def test_a_star_in_a_webhooks_host_stays_in_the_host(tmp_path):
    policy = load(tmp_path, acme='tenant: acme\nallow: {webhooks: ["https://*.acme.test/*"]}')["acme"]
    urls = [
        "https://a.acme.test/hook",
        "https://b.test/.acme.test/",
        "https://b.test#.acme.test/",
        "https://b.test\\.acme.test/",
    ]

    assert [decide(policy, (), "webhooks", url).allowed for url in urls] == [True, False, False, False]


def test_a_heading_with_nothing_under_it_keeps_the_defaults(tmp_path):
    defaults = "pii: {upstream: block}\nbudget: {day: 5}"
    policy = load(tmp_path, _defaults=defaults, acme="tenant: acme\npii:\nbudget:\n  # day: 9\n")["acme"]

    assert (policy.pii.upstream, policy.budget.day) == ("block", 5)


def test_a_key_can_move_between_two_files_in_one_save(tmp_path):
    load(tmp_path, acme="tenant: acme", globex=CLEAN.replace("acme", "globex"))
    folder = PolicyFolder(tmp_path)
    folder.load()

    load(tmp_path, acme=CLEAN, globex="tenant: globex")
    folder.reload(), folder.reload()

    assert (folder.problems, folder.policies.by_digest[DIGEST][0].tenant) == ({}, "acme")


def test_top_level_x_keys_may_hold_anchors_and_other_unknown_keys_are_refused(tmp_path):
    anchored = "x-common: &caps {month: 500}\nx-note: ${UNSET}\n" + CLEAN.replace("month: 500", "<<: *caps")
    assert load(tmp_path, acme=anchored) == load(tmp_path, acme=CLEAN)
    for mistake in "x_common: 1", "budgte: {}", "state: {x-common: 1}":
        with pytest.raises(SluicewayError, match="unknown key"):
            load(tmp_path, acme=f"{anchored}{mistake}\n")


def test_a_key_is_not_added_to_a_list_that_is_an_anchor(tmp_path):
    load(tmp_path, acme=f"x-keys: &keys [{{name: web, sha256: {DIGEST}}}]\ntenant: acme\nkeys: *keys\n")
    with pytest.raises(SluicewayError, match="no key can be added to an anchor"):
        add_key(tmp_path, "acme", name="new")
