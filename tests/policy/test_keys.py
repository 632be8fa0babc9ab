"""Revoking keys, by command or by an edit that breaks the file, and what a broken file does to others."""

import asyncio
import codecs
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

import sluiceway
from sluiceway.policy.identity import key_digest
from sluiceway.policy.keys import add_key, revoke_keys
from sluiceway.policy.registry import PolicyFolder
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.base import now
from tests.policy.commands import command
from tests.support.site import eventually, key_entry

A, B, C = map(key_digest, "abc")
LAYOUTS = {
    "lines": (
        f"tenant: acme\nkeys:  # 钥匙\n  - {{name: a, sha256: {A}}}\n",
        f"  - {{name: b, sha256: {B}}}  # Bob's\n",
        f"  # the app\n  - {{name: c, sha256: {C}}}\nallow: {{models: [m]}}\n",
    ),
    "blocks": (
        f"keys:\n- name: a\n  sha256: {A}\n",
        f"- name: b\n  sha256: {B}\n",
        f"\n# the app\n- sha256: {C}\n  name: c\ntenant: acme\n",
    ),
    "json": (
        f'{{"tenant": "acme", "keys": [{json.dumps(key_entry("a"))}, ',
        f"{json.dumps(key_entry('b'))}, ",
        f"{json.dumps(key_entry('c'))}]}}\n",
    ),
    "flow": (
        f"tenant: acme\nkeys: [\n  {{name: a, sha256: {A}}},\n",
        f"  {{name: b, sha256: {B}}},\n",
        f"  {{name: c, sha256: {C}}}\n]\n",
    ),
}
MISTAKES = [
    "budgit: {day: 5}",
    "budget: [5",
    "\tbudget: 5",
    'mode: "open',
    "tenant: twice",
    "<<: &x {<<: *x}",
]


def working(folder):
    return {key.name for _, key in folder.policies.by_digest.values() if not key.has_expired(now())}


def edited(tmp_path, before, **after):
    (tmp_path / "acme.yaml").write_text(before)
    folder = PolicyFolder(tmp_path)
    folder.check()
    for name, text in after.items():
        (tmp_path / f"{name}.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    folder.load()
    assert folder.problems
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_removed_key_stops_though_the_edit_has_a_mistake(tmp_path, layout, mistake):
    head, entry, tail = LAYOUTS[layout]
    assert working(edited(tmp_path, head + entry + tail, acme=head + tail + mistake)) == {"a", "c"}


@pytest.mark.parametrize("mistake", ["budgit: 5", "budget: [5"])
@pytest.mark.parametrize(
    "entry",
    [
        f"# - name: b\n#   sha256: {B}\n",
        f"- name: b\n  sha256: {B}\n  expires: 2020-01-01\n",
        f"- name: b\n  sha256: {B}\n expires: 2020-01-01\n",
        f"- name: b\n  sha256: {B}\n\texpires: 2020-01-01\n",
        f"- name: b\n  sha256: {B}\n  expirs: 2020-01-01\n",
        f"- name: b\n  sha256: {B}\n  agent: narrower\n",
        f"- name: b\n  sha256: {key_digest('new')}\n",
    ],
    ids=["comment", "expired", "badly indented", "tab", "misspelt", "narrowed", "rotated"],
)
def test_so_does_one_that_is_commented_out_expired_or_changed(tmp_path, entry, mistake):
    head, old, tail = LAYOUTS["blocks"]
    assert working(edited(tmp_path, head + old + tail, acme=head + entry + tail + mistake)) == {"a", "c"}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mistake", MISTAKES[1:4])
def test_a_key_is_revoked_in_a_file_that_is_not_yaml(tmp_path, layout, mistake, newline):
    whole = "".join(LAYOUTS[layout])
    folder = edited(tmp_path, whole, acme=codecs.BOM_UTF8 + (whole + mistake).replace("\n", newline).encode())
    with pytest.raises(SluicewayError, match="`d` could not be picked out"):
        revoke_keys(tmp_path, "acme", "d")
    assert [key.name for key, _ in revoke_keys(tmp_path, "acme", "b")] == ["b"]
    folder.load()
    assert working(folder) == {"a", "c"}
    left = (tmp_path / "acme.yaml").read_text("utf-8-sig")
    assert [key["name"] for key in yaml.safe_load(left.removesuffix(mistake))["keys"]] == ["a", "c"]
    assert left.count("#") == whole.count("#")


def test_the_mistake_may_be_elsewhere_or_leave_nothing_to_read(tmp_path):
    head, entry, tail = LAYOUTS["lines"]
    whole = head + entry + tail
    assert working(edited(tmp_path, whole, acme=(head + tail).encode("gbk"))) == {"a", "c"}
    assert working(edited(tmp_path, whole, acme="")) == set()
    folder = edited(tmp_path, whole, acme=head + tail, _defaults="budget: [")
    assert working(folder) == {"a", "c"}
    (tmp_path / "gone.yaml").symlink_to("nowhere")
    (tmp_path / "acme.yaml").write_text(head)
    assert folder.load().by_tenant["acme"].policy.allow.models == ("m",)
    assert working(folder) == {"a"}


def test_keys_go_with_their_folder(tmp_path):
    (policies := tmp_path / "policies").mkdir()
    add_key(policies, "acme", name="a")
    folder = PolicyFolder(policies)
    folder.check()
    folder.reload()
    shutil.rmtree(policies)
    assert (folder.reload(), working(folder)) == (False, {"a"})  # it may be being replaced
    assert (folder.reload(), working(folder)) == (True, set())


def test_a_stale_copy_of_a_file_is_never_served_in_its_place(tmp_path):
    (tmp_path / "acme.yaml").write_text("".join(LAYOUTS["lines"]))
    running = PolicyFolder(tmp_path)
    running.check()
    shutil.copy(tmp_path / "acme.yaml", tmp_path / "acme copy.yaml")
    assert running.load().by_tenant["acme"].path.name == "acme.yaml"
    starting = PolicyFolder(tmp_path)
    assert (starting.load().by_digest, list(starting.policies.closed)) == ({}, ["acme"])
    (tmp_path / "acme copy.yaml").unlink()
    assert (len(starting.load().by_digest), starting.policies.closed) == (3, {})


async def test_a_broken_file_closes_only_its_tenant_until_it_is_mended(site):
    site.policy("acme", budgit=5)
    assert (await command(site, "key", "new", "globex")).code == 0
    assert (await command(site, "policy", "explain", "globex", "--model", "fast")).code == 0
    for arguments in (
        ["key", "new", "acme"],
        ["policy", "check"],
        ["policy", "explain", "acme", "--id", "x"],
    ):
        done = await command(site, *arguments)
        assert (done.code, "unknown key `budgit`" in done.err) == (2, True)
    for tenant, problem in ((None, "2 tenants"), ("acme", "budgit")):
        with pytest.raises(SluicewayError, match=problem):
            async with sluiceway.embed(site.config_path, tenant=tenant):
                pass
    await site.start()
    assert (await site.chat(key="globex-key")).status == 200
    assert (await site.chat()).json["error"]["code"] == "policy_invalid"
    assert (await site.request("GET", "/readyz")).json == {"status": "ok", "failing": ["policies"]}
    site.policy("acme")

    async def is_served():
        return (await site.chat()).status == 200

    await eventually(is_served)


@pytest.mark.slow
async def test_a_closed_tenants_unfinished_run_waits_for_it(site):
    members = {"desk": {"description": "Anything", "model": "fast", "instruction": "Answer."}}
    site.configure(graphs={"support": {"supervisor": {"model": "fast", "members": members}}})
    site.upstream.script(lambda _: asyncio.Event().wait())
    await site.spawn()
    await site.request("POST", "/v1/runs", {"graph": "support", "input": "Hi", "wait": False})
    await eventually(lambda: site.upstream.requests)
    await site.kill()
    site.policy("acme", budgit=5)
    await site.start()
    for _ in range(2):
        await site.gateway.runtime.housekeep()
    assert await site.table("SELECT status FROM graph_runs") == [("running",)]
    site.policy("acme")

    async def is_done():
        return await site.table("SELECT status FROM graph_runs") == [("done",)]

    await eventually(is_done)


async def test_a_gateway_that_can_serve_nobody_is_not_ready(site):
    (site.folder / "policies/_defaults.yaml").write_text("budget: [")
    await site.start()
    assert (await site.request("GET", "/readyz")).status == 503


def test_keys_made_and_revoked_at_once_are_all_kept_or_gone(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        made = [key for key, _ in pool.map(lambda n: add_key(tmp_path, "acme", name=f"k{n}"), range(16))]
        list(pool.map(lambda n: revoke_keys(tmp_path, "acme", f"k{n}"), range(8)))
    assert PolicyFolder(tmp_path).check().by_digest.keys() == set(map(key_digest, made[8:]))
    assert [each.name for each in tmp_path.iterdir()] == ["acme.yaml"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("windows", [False, True])
def test_revoking_takes_out_one_entry_and_nothing_else(tmp_path, layout, windows):
    def saved(text):
        return codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode() if windows else text.encode()

    (head, entry, tail), real = LAYOUTS[layout], tmp_path / "real"
    real.write_bytes(saved(head + entry + tail))
    real.chmod(0o640)
    (tmp_path / "acme.yaml").symlink_to(real)
    revoke_keys(tmp_path, "acme", "b")
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (saved(head + tail), 0o640)
    for name in "ca":
        revoke_keys(tmp_path, "acme", name)
    key, _ = add_key(tmp_path, "acme")
    assert list(PolicyFolder(tmp_path).check().by_digest) == [key_digest(key)]


def test_an_entry_that_others_depend_on_is_left_for_a_person(tmp_path):
    text = f"tenant: acme\nkeys:\n- &a {{name: a, sha256: {A}}}\n- {{<<: *a, name: b, sha256: {B}}}\n"
    (tmp_path / "acme.yaml").write_text(text)
    with pytest.raises(SluicewayError, match="by hand"):
        revoke_keys(tmp_path, "acme", "a")
    assert (tmp_path / "acme.yaml").read_text() == text


async def test_the_commands_list_and_revoke_by_name_or_digest(site):
    for _ in range(3):
        await command(site, "key", "new", "acme", "--name", "bot", "--agent", "bot", "--for-users")
    bots = [row for row in (await command(site, "key", "list", "acme", "--json")).json if row["agent"]]
    assert [(row["name"], row["for_users"]) for row in bots] == [("bot", True)] * 3
    assert "globex-ops" in (await command(site, "key", "list")).out
    path = site.folder / "policies/acme.yaml"
    path.write_text(path.read_text() + "budgit: 5\n")
    assert len((await command(site, "key", "revoke", "acme", bots[0]["digest"], "--json")).json) == 1
    assert len((await command(site, "key", "revoke", "acme", "bot", "--json")).json) == 2
    assert [key["name"] for key in yaml.safe_load(path.read_text())["keys"]] == ["acme-key", "acme-ops"]
    assert "Did you mean `acme-key`?" in (await command(site, "key", "revoke", "acme", "acme-kye")).err
    assert "Did you mean `acme`?" in (await command(site, "key", "list", "acne")).err
