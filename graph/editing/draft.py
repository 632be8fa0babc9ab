"""What an admin has typed, and the supervisor that it makes.

A draft is read field by field onto the version that it began from, and never as YAML. So it can set only
text, and names from a list. Code, folders and options carry over unseen.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from sluiceway.graph.spec import MemberSpec, SupervisorSpec, name_problem
from sluiceway.policy.yaml_files import VARIABLE
from sluiceway.store.errors import bad_request

MOST_MEMBERS = 128
"""As many functions as OpenAI takes in one request."""
LONGEST_TEXT = 50_000
LONGEST_NOTE = 200


class Offered(NamedTuple):
    models: list[str]
    agents: list[str]
    mcp: list[str]


class Base(msgspec.Struct, frozen=True):
    graph: str
    label: str
    file: str
    supervisor: SupervisorSpec
    first_names: dict[str, str]


@dataclass
class Row:
    """A member's part of the form, or the supervisor's own. A field's name is `key`, a dot and its own."""

    key: str
    was: str | None
    """Its name in the base. None for a new member."""
    spec: MemberSpec
    name: str
    description: str
    instruction: str
    runs: str
    """`models:NAME` or `agents:NAME`, and empty for Python code."""
    mcp: list[str]
    approval: bool
    removed: bool
    members: list["Row"] = field(default_factory=list)

    def kept(self) -> Iterator["Row"]:
        """Its members, but for those that were removed, or added and left blank."""
        given = (
            each for each in self.members if each.was or each.name or each.description or each.instruction
        )
        return (each for each in given if not each.removed)

    def walk(self) -> Iterator["Row"]:
        for each in self.kept():
            yield each
            yield from each.walk()

    @property
    def has_other_members(self) -> bool:
        """At any depth, since a router's routes lead on down."""
        before = list(self.spec.supervisor.members) if self.spec.supervisor else []
        return {each.name for each in self.kept()} != set(before) or any(
            each.has_other_members or each.name != each.was for each in self.kept()
        )


class Draft:
    def __init__(self, base: Base, form: Mapping[str, list[str]] | None = None) -> None:
        """With no `form`, the base as it is. A form's `add` names the row that gets one more member."""
        self.base = base
        self.problems: dict[str, str] = {}
        """By field."""
        self.added: str | None = None
        self._form = form or {}
        self.note = self._text("note", "").strip()
        self.top = self._row("s", "", MemberSpec(supervisor=base.supervisor))

    def spec(self, offered: Offered) -> SupervisorSpec:
        """Refuses a draft that has `problems`, or changes nothing."""
        self._check_text("note", self.note, LONGEST_NOTE)
        for row in self.top, *self.top.walk():
            self._check(row, offered)
        if self.problems:
            raise bad_request("Nothing was saved. Mend what is marked below.")
        if (spec := _supervisor(self.top)) == self.base.supervisor:
            raise bad_request(f"Nothing differs from {self.base.label}, so there is nothing to save.")
        return spec

    def first_names(self) -> dict[str, str]:
        began = {row.name: self.base.first_names.get(row.was, row.was) for row in self.top.walk() if row.was}
        return {name: first for name, first in began.items() if name != first}

    def _text(self, name: str, before: str) -> str:
        """A browser rewrites line breaks, which is no edit."""
        typed = _lines(self._form.get(name, [before])[0])
        return before if typed == _lines(before) else typed

    def _row(self, key: str, was: str | None, spec: MemberSpec) -> Row:
        own, form = spec.supervisor or spec, self._form
        runs = f"models:{own.model}" if own.model else f"agents:{spec.agent}" if spec.agent else ""
        is_sent = f"{key}.name" in form  # a box that is not ticked is not sent
        row = Row(
            key,
            was,
            spec,
            name=self._text(f"{key}.name", was or "").strip(),
            description=self._text(f"{key}.description", spec.description),
            instruction=self._text(f"{key}.instruction", own.instruction),
            runs=runs and self._text(f"{key}.runs", runs),
            mcp=list(dict.fromkeys(form.get(f"{key}.mcp", []))) if is_sent else spec.mcp,
            approval=f"{key}.approval" in form if is_sent else spec.approval,
            removed=f"{key}.removed" in form,
        )
        if team := spec.supervisor:
            row.members = [self._row(f"{key}.{at}", *each) for at, each in enumerate(team.members.items())]
            while f"{key}.{len(row.members)}.name" in form:
                row.members.append(self._row(f"{key}.{len(row.members)}", None, MemberSpec(model=team.model)))
            if form.get("add") == [key]:
                self.added = f"{key}.{len(row.members)}"
                row.members.append(self._row(self.added, None, MemberSpec(model=team.model)))
        return row

    def _check(self, row: Row, offered: Offered) -> None:
        def note(name: str, problem: str) -> None:
            self.problems[f"{row.key}.{name}"] = problem

        self._check_text(f"{row.key}.description", row.description, LONGEST_TEXT)
        self._check_text(f"{row.key}.instruction", row.instruction, LONGEST_TEXT)
        section, _, name = row.runs.partition(":")
        choices = {"models": offered.models, "agents": [] if row.spec.supervisor else offered.agents}
        if not row.spec.python and name not in choices.get(section, ()):
            note("runs", "Choose one of those in the config.")
        if unknown := set(row.mcp).difference(offered.mcp):
            note("mcp", f"`{min(unknown)}` is not among the config's MCP servers.")
        members, names = list(row.kept()), set[str]()
        if row.spec.supervisor and not 0 < len(members) <= MOST_MEMBERS:
            note("members", f"A supervisor needs 1 to {MOST_MEMBERS} members.")
        for each in members:
            self._check_text(f"{each.key}.name", each.name, LONGEST_TEXT)
            taken = "Another member has this name." if each.name in names else None
            if problem := name_problem(each.name, "member") or taken:
                self.problems[f"{each.key}.name"] = problem if each.name else "Give this member a name."
            elif ">" in each.name and each.name != each.was:
                self.problems[f"{each.key}.name"] = "`>` stands between a route's hops, so leave it out."
            if each.spec.description.strip() and each.spec.model and not each.description.strip():
                self.problems[f"{each.key}.description"] = "The supervisor chooses by this, so give one."
            names.add(each.name)

    def _check_text(self, name: str, text: str, longest: int) -> None:
        if len(text) > longest:
            self.problems[name] = f"This has {len(text):,} characters, and the limit is {longest:,}."
        elif found := VARIABLE.search(text):
            self.problems[name] = (
                f"`{found[0][:60]}` would read an environment variable once exported. Write it another way."
            )


def _lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _supervisor(row: Row) -> SupervisorSpec:
    spec = row.spec.supervisor
    assert spec
    if row.has_other_members:  # a router would be sure of the old members for what is now another's
        spec = replace(spec, router=None, unsure="model", question=None)
    members = {each.name: _member(each) for each in row.kept()}
    return replace(spec, model=row.runs.partition(":")[2], instruction=row.instruction, members=members)


def _member(row: Row) -> MemberSpec:
    spec = replace(row.spec, description=row.description, approval=row.approval)
    section, _, name = row.runs.partition(":")
    if spec.supervisor:
        return replace(spec, supervisor=_supervisor(row))
    if section == "agents":
        return replace(spec, agent=name, model=None, instruction="", options={}, mcp=[], hand_back=False)
    if section == "models":
        mcp = spec.mcp if set(row.mcp) == set(spec.mcp) else row.mcp
        return replace(spec, model=name, agent=None, instruction=row.instruction, mcp=mcp)
    return spec
