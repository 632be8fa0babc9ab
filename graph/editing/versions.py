"""Saving versions and sharing traffic among them, in every process at once.

The file has the last word. A split holds only for the versions and weights that the file gave the graph when
it was made, so a deploy that changes those is served as written.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Literal, TypeVar

from sluiceway.graph.codec import fingerprint
from sluiceway.graph.editing import changes
from sluiceway.graph.editing.changes import Change, Saved, Shares, Split
from sluiceway.graph.editing.draft import Base, Draft, Offered
from sluiceway.graph.lifecycle.catalog import Catalog, Version
from sluiceway.graph.spec import GraphSpec, SupervisorSpec, references, stated, supervisors
from sluiceway.store.errors import Refusal, SluicewayError, bad_request, not_found
from sluiceway.store.lease import Lease, outlast_leases
from sluiceway.store.records.base import now
from sluiceway.store.sealing import GATEWAY
from sluiceway.store.store import Store

C = TypeVar("C", bound=Change)


class Versions:
    def __init__(self, store: Store, catalog: Catalog) -> None:
        self.saved = defaultdict[str, dict[str, Saved]](dict)
        self.splits = defaultdict[str, list[Split]](list)
        self.files: dict[str, str] = {}
        """For each graph that can be edited, a digest of the versions and weights in the file."""
        self._store = store
        self._catalog = catalog
        self._names: Mapping[str, Collection[str]] = {}
        self._in_force: dict[str, Shares] = {}
        self._just_loaded: set[str] = set()
        self._revision: int | None = None
        self._lease = Lease(self._read)

    def follow_file(self, names: Mapping[str, Collection[str]]) -> None:
        """Call it when the catalog has been configured. `names` are those in the config, by section."""
        before, self._names = self.files, names
        self.files = {
            graph: fingerprint([(v.label, stated(v.source), v.weight) for v in listing.versions.values()])
            for graph, listing in self._catalog.configured.items()
            if any(each.source.supervisor for each in listing.versions.values())
        }
        for graph, digest in self.files.items():
            if digest != before.get(graph):
                self._just_loaded.add(graph)
                self._begin(graph)
            self._apply(graph)

    async def catch_up(self, graph: str | None = None) -> None:
        if graph in self.files or (graph is None and self.files):
            await self._lease.catch_up()

    async def end_old_splits(self) -> None:
        """Record that a new file has taken over, so that putting the old one back revives no split."""
        for graph in self._just_loaded & self.files.keys():
            await self._commit(lambda: self._file_changed(graph))  # noqa: B023 - it is awaited at once
            self._just_loaded.discard(graph)

    def labels(self, graph: str) -> list[str]:
        """The file's versions, and then the saved ones."""
        return list({**self.in_file(graph), **self.saved[graph]})

    def in_file(self, graph: str) -> dict[str, Version]:
        return self._catalog.configured.get(graph, self._catalog.listing(graph)).versions

    def entry(self, graph: str) -> GraphSpec:
        return self._catalog.listing(graph).spec

    def edit(self, graph: str, label: str) -> Saved | None:
        """None for a version of the file's, which may have been exported under the same label."""
        return None if label in self.in_file(graph) else self.saved[graph].get(label)

    def supervisor(self, graph: str, label: str) -> SupervisorSpec | None:
        """None for a version that is written in Python."""
        if saved := self.edit(graph, label):
            return saved.supervisor
        if label not in self.in_file(graph):
            raise not_found("version")
        return self.in_file(graph)[label].source.supervisor

    def runnable(self, graph: str, label: str | None) -> Version:
        """Live or not. With no label, the one with most traffic."""
        if label is None or (saved := self.edit(graph, label)) is None:
            return self._catalog.listing(graph).named(label)
        return self._build(graph, label, saved.supervisor)

    def problem(self, graph: str, label: str) -> str | None:
        """Why a saved version cannot run under today's config."""
        saved = self.edit(graph, label)
        return self._unconfigured(graph, saved.supervisor) if saved else None

    def shares(self, graph: str) -> Shares:
        return _as_shares({v.label: v.weight for v in self._catalog.listing(graph).versions.values()})

    def state(self, graph: str) -> str:
        """Changes whenever what serves the graph does."""
        return fingerprint((self.files.get(graph), self.shares(graph)))

    def without(self, graph: str, label: str) -> Shares:
        """Who would serve if this version did not: the other live ones, or else those that it replaced."""
        barred, earlier = {label}, [{each: n for each, n in self.shares(graph).items() if each != label}]
        for split in itertools.takewhile(
            lambda each: each.file == self.files[graph], self.splits[graph][::-1]
        ):
            barred.update([split.label] if split.action == "rolled_back" else ())
            if barred.isdisjoint(split.shares):
                earlier.append(split.shares or self._file_shares(graph))
        for shares in *earlier, self._file_shares(graph):
            usable = {
                each: n for each, n in shares.items() if each != label and not self.problem(graph, each)
            }
            if usable:
                return _as_shares(usable)
        return {}

    def first_names(self, graph: str, label: str) -> dict[str, str]:
        return saved.first_names if (saved := self.saved[graph].get(label)) else {}

    def other_names(self, graph: str, label: str) -> dict[str, str]:
        """What this version calls the members that go by another name in other versions, and so in labels."""
        spec, first = self.supervisor(graph, label), self.first_names(graph, label)
        own = {first.get(name, name): name for each in supervisors(spec) for name in each.members}
        known = [pair for each in self.saved[graph].values() for pair in each.first_names.items()]
        names = own | {name: own[began] for name, began in known if began in own}
        return {name: mine for name, mine in names.items() if name not in own.values()}

    def offered(self) -> Offered:
        """Of the models that match a pattern such as `*`, only those that some graph names."""
        names = {section: {*self._names.get(section, ())} for section in ("models", "agents", "mcp")}
        for listing in self._catalog.configured.values():
            for _, section, name in references(listing.spec):
                names[section].add(name)
        return Offered(*(sorted(name for name in each if "*" not in name) for each in names.values()))

    def base(self, graph: str, label: str) -> Base:
        if (spec := self.supervisor(graph, label)) is None:
            raise bad_request("This version is written in Python, so it is changed in its own file.")
        file = saved.file if (saved := self.edit(graph, label)) else self.files[graph]
        return Base(graph, label, file, spec, self.first_names(graph, label))

    async def save(self, draft: Draft, by: str) -> Saved:
        """Saving the same thing twice gives one version."""
        base, graph = draft.base, draft.base.graph
        if graph not in self.files:
            raise bad_request("The file no longer has a supervisor by this name.")
        spec = draft.spec(self.offered())
        self._build(graph, "", spec)

        def twin() -> Saved | None:
            same = (each for each in self.saved[graph].values() if each.parent == base.label)
            return next((e for e in same if (e.supervisor, e.note) == (spec, draft.note)), None)

        def new() -> Saved | None:
            labels = (f"edit-{number}" for number in itertools.count(len(self.saved[graph]) + 1))
            saved = Saved(
                graph=graph,
                label=next(each for each in labels if each not in self.labels(graph)),
                file=base.file,
                by=by,
                at=now(),
                supervisor=spec,
                parent=base.label,
                before=base.supervisor,
                first_names=draft.first_names(),
                note=draft.note,
            )
            return None if twin() else saved

        saved = await self._commit(new) or twin()
        assert saved
        return saved

    async def share(self, graph: str, label: str, percent: int, by: str, seen: str) -> None:
        """100 promotes a version and 0 rolls it back. `seen` is the `state` that the admin decided on."""
        if graph not in self.files:
            raise bad_request("This graph is written in Python, so its weights are set in the file.")
        self.supervisor(graph, label)

        def split() -> Split | None:
            if round(self.shares(graph).get(label, 0) * 100, 6) == percent:
                return None
            if seen != self.state(graph):
                raise Refusal(409, "conflict", "The traffic has changed since this page was loaded.")
            if percent:
                self.runnable(graph, label)
            if not (rest := self.without(graph, label)) and percent < 100:
                raise bad_request("No other version has served this graph. Promote another one instead.")
            shares = _as_shares({each: n * (100 - percent) for each, n in rest.items()} | {label: percent})
            action: Literal["shared", "promoted", "rolled_back"] = (
                "promoted" if percent == 100 else "shared" if percent else "rolled_back"
            )
            file = self.files[graph]
            return Split(graph=graph, label=label, file=file, by=by, at=now(), action=action, shares=shares)

        await self._commit(split)

    async def _commit(self, decide: Callable[[], C | None]) -> C | None:
        """Where another admin's change gets in first, this one is decided again in its light."""
        keys = await self._store.keyring.of(GATEWAY)
        while True:
            await self._read()
            if (change := decide()) is None:
                return None
            revision = (self._revision or 0) + 1
            if await self._store.db.write(lambda tx: changes.add(tx, keys, revision, change)):  # noqa: B023
                await outlast_leases()
                await self._lease.catch_up()
                return change

    async def _read(self) -> None:
        known, keys = self._revision or 0, await self._store.keyring.of(GATEWAY)
        rows = await self._store.db.read(lambda tx: changes.after(tx, known))
        is_first, self._revision = self._revision is None, self._revision or 0
        changed = set()
        for revision, sealed in rows:
            if revision <= self._revision:  # another read got there first
                continue
            self._revision = revision
            match change := changes.opened(keys, revision, sealed):
                case Saved():
                    self.saved[change.graph][change.label] = change
                case Split():
                    self.splits[change.graph].append(change)
                    # In a rolling deploy, a replica goes on with the split that was made for its own file.
                    if change.file == self.files.get(change.graph):
                        self._in_force[change.graph] = change.shares
                        changed.add(change.graph)
        for graph in changed:
            if is_first:
                self._begin(graph)
            self._apply(graph)

    def _begin(self, graph: str) -> None:
        last = self.splits[graph][-1:]
        self._in_force[graph] = last[0].shares if last and last[0].file == self.files[graph] else {}

    def _file_changed(self, graph: str) -> Split | None:
        file, last = self.files.get(graph), self.splits[graph][-1:]
        if not (file and last and last[0].shares and last[0].file != file):
            return None
        label = self._catalog.configured[graph].named(None).label
        return Split(graph=graph, label=label, file=file, by=None, at=now(), action="file_changed", shares={})

    def _apply(self, graph: str) -> None:
        """A live version that can no longer run leaves its share to the others, or else to the file."""
        live = []
        for label, share in self._in_force[graph].items():
            try:
                live.append((self.runnable(graph, label), share))
            except Refusal as refusal:
                changes.log.error("Version %s of %s gets no traffic. %s", label, graph, refusal)
        self._catalog.share(graph, live)

    def _file_shares(self, graph: str) -> Shares:
        return _as_shares({label: each.weight for label, each in self.in_file(graph).items()})

    def _build(self, graph: str, label: str, spec: SupervisorSpec) -> Version:
        if problem := self._unconfigured(graph, spec):
            raise bad_request(problem)
        try:
            return self._catalog.built(label, spec)
        except SluicewayError as error:
            raise bad_request(str(error)) from error

    def _unconfigured(self, graph: str, spec: SupervisorSpec) -> str | None:
        """Whatever was stored, only the file can name code, or a folder to read."""
        for _, section, name in references(GraphSpec(supervisor=spec)):
            if not self._catalog.can_call((section, name)):
                return f"`{name}` is no longer in the config's `{section}`."
        allowed = {each for v in self.in_file(graph).values() for each in _imports(v.source.supervisor)}
        gone = sorted(_imports(spec) - allowed)
        return f"The file no longer names `{gone[0]}` for this graph." if gone else None


def _imports(spec: SupervisorSpec | None) -> set[str]:
    named = (
        [each.router, *(member.python for member in each.members.values())] for each in supervisors(spec)
    )
    return {name for names in named for name in names if name}


def _as_shares(weights: Mapping[str, float]) -> Shares:
    total = sum(weights.values())
    return {label: round(weight / total, 12) for label, weight in weights.items() if weight}
