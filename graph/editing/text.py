"""A version as text: how it differs from another, and its YAML."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import msgspec
import yaml

from sluiceway.graph.codec import as_text
from sluiceway.graph.spec import GraphSpec, MemberSpec, SupervisorSpec, VersionSpec, stated

MOST_WORDS = 4000
"""Matching takes quadratic time, so a longer text is compared line by line."""
_WORD = re.compile(r"[A-Za-z0-9_]+|.", re.DOTALL)  # Chinese has no spaces, so it goes by character

Piece = tuple[Literal["same", "old", "new"], str]


class Difference(NamedTuple):
    member: tuple[str, ...]
    """Empty for the supervisor itself."""
    kind: Literal["added", "removed", "changed"]
    fields: dict[str, list[Piece]]


def differences(
    before: SupervisorSpec, after: SupervisorSpec, renamed: Mapping[str, str]
) -> list[Difference]:
    """`renamed` has the names that `after` gives to members of `before`."""
    old = dict(_fields(MemberSpec(supervisor=before), (), renamed))
    new = dict(_fields(MemberSpec(supervisor=after), (), {}))
    found = []
    for path in new | old:
        was, now = old.get(path, {}), new.get(path, {})
        fields = {
            name: _pieces(was.get(name, ""), now.get(name, ""), name in ("description", "instruction"))
            for name in now | was
            if was.get(name) != now.get(name) and (name != "name" or (was and now))
        }
        if fields:
            found.append(
                Difference(path, "changed" if was and now else "added" if now else "removed", fields)
            )
    return found


def _fields(
    spec: MemberSpec, path: tuple[str, ...], renamed: Mapping[str, str], name: str = ""
) -> Iterator[tuple[tuple[str, ...], dict[str, str]]]:
    given = {"name": name} | msgspec.to_builtins(spec)
    given |= given.pop("supervisor", {})
    yield path, {key: as_text(value) for key, value in given.items() if key != "members"}
    members = spec.supervisor.members if spec.supervisor else {}
    for own, member in members.items():
        other = renamed.get(own, own)
        yield from _fields(member, (*path, own if other in members else other), renamed, own)


def _pieces(before: str, after: str, is_prose: bool) -> list[Piece]:
    old, new = (_WORD.findall(each) if is_prose else [each] for each in (before, after))
    if max(len(old), len(new)) > MOST_WORDS:
        old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    pieces: list[Piece] = []
    for tag, a, b, c, d in difflib.SequenceMatcher(None, old, new).get_opcodes():
        gone, come = "".join(old[a:b]), "".join(new[c:d])
        pieces += [("same", gone)] if tag == "equal" else [("old", gone), ("new", come)]
    return [each for each in pieces if each[1]]


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # YAML reads these as line breaks unless they are escaped.
        style = '"' if re.search("[\x85\u2028\u2029]", text) else "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def as_yaml(graph: str, spec: GraphSpec, label: str, supervisor: SupervisorSpec) -> str:
    """It keeps its label, so that its threads and its scores stay with it in the file."""
    versions = {label: VersionSpec(supervisor=supervisor)}
    entry = msgspec.structs.replace(spec, supervisor=None, versions=versions, webhook=None)
    heading = "# Put this in place of the graph's entry in sluiceway.yaml.\n"
    heading += "# Keep that entry's `webhook`, which holds a secret and is left out.\n" * bool(spec.webhook)
    body = {"graphs": {graph: stated(entry)}}
    return heading + yaml.dump(body, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=110)
