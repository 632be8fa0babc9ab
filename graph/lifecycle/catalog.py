"""The graphs that this process can run, their versions, and which version a run gets."""

import contextlib
import dataclasses
import logging
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import cachetools
import msgspec

from sluiceway.graph import code_digest
from sluiceway.graph.codec import fingerprint
from sluiceway.graph.definition.loading import build
from sluiceway.graph.definition.parts import Callee, Worker, check_timeout
from sluiceway.graph.errors import GraphError
from sluiceway.graph.spec import GraphSpec, SupervisorSpec, VersionSpec, WebhookSpec, stated
from sluiceway.graph.storage.runs import VERSION_GONE, RunRow, Start
from sluiceway.policy.yaml_files import suggestion
from sluiceway.store.errors import Refusal, SluicewayError, not_found

Timeouts = Callable[[Callee], float | None]
IN_PROGRAM = VersionSpec(python="__main__:graph")
CHANGES_SHOWN = 10
BUILT_KEPT = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Version:
    label: str
    source: VersionSpec
    shape: str
    """A digest of its nodes, edges and tools. A run continues only on a version of the same shape."""
    code: str
    worker: Worker
    weight: float
    parts: list[tuple[str, str, str]]


@dataclass(frozen=True)
class Listing:
    spec: GraphSpec
    versions: dict[str, Version]

    def named(self, label: str | None) -> Version:
        """With no label, the one with most weight."""
        if label is None:
            return max(self.versions.values(), key=lambda each: each.weight)
        if label not in self.versions:
            raise Refusal(404, "not_found", f"No such version. {suggestion(label, self.versions)}")
        return self.versions[label]

    def choose(self, sticking_to: str | None, pin: str | None = None) -> Version:
        """A thread stays on its version for as long as that has any weight. So does a caller's `pin`."""
        if (wanted := self.versions.get(pin or sticking_to or "")) and wanted.weight:
            return wanted
        if pin:
            raise not_found("live version")
        versions = list(self.versions.values())
        return random.choices(versions, [each.weight for each in versions])[0]


class Catalog:
    def __init__(self, timeouts: Timeouts | None = None) -> None:
        """Without `timeouts`, graphs are not checked against the config's models and agents."""
        self._timeouts = timeouts
        self._folder = Path()
        self._built = cachetools.LRUCache[bytes, Version](BUILT_KEPT)
        self._added: dict[str, Listing] = {}
        self._ruled_out = cachetools.LRUCache[tuple[str, str], set[str]](10_000)
        self.configured: dict[str, Listing] = {}
        """As the file has them."""
        self.listings: dict[str, Listing] = {}
        """As they are served: with the weights that were set in the console, and its live versions."""
        self.webhook: WebhookSpec | None = None
        """For the graphs that have none of their own."""

    def configure(self, specs: Mapping[str, GraphSpec], folder: Path) -> None:
        listings = {}
        for name, spec in specs.items():
            try:
                listings[name] = self._listing(spec, folder)
            except SluicewayError as error:
                raise GraphError(f"graphs.{name}: {error}") from error
        self._folder, self.configured, self.listings = folder, listings, listings | self._added
        self._ruled_out.clear()
        self._built.clear()

    def share(self, graph: str, live: Sequence[tuple[Version, float]]) -> None:
        """Serve these versions by these weights. With none, the file's weights hold."""
        listing = self.configured[graph]
        weighted = [*((each, 0.0) for each in listing.versions.values()), *live] if live else []
        versions = {each.label: dataclasses.replace(each, weight=weight) for each, weight in weighted}
        self.listings = (
            self.listings | {graph: Listing(listing.spec, versions or listing.versions)} | self._added
        )

    def built(self, label: str, supervisor: SupervisorSpec) -> Version:
        """A version that the file does not have."""
        if (key := msgspec.json.encode(supervisor)) not in self._built:
            source = VersionSpec(supervisor=supervisor)
            self._built[key] = self._version("", source, build(source, self._folder), self._folder)
        return dataclasses.replace(self._built[key], label=label or self._built[key].label)

    def can_call(self, callee: Callee) -> bool:
        return self._timeouts is None or self._timeouts(callee) is not None

    def add(self, name: str, worker: Worker) -> None:
        if not isinstance(worker, Worker):
            raise GraphError(f"`{name}` is a {type(worker).__name__}, not a Graph, Supervisor or Agent.")
        version = self._version("", IN_PROGRAM, worker, self._folder)
        spec = GraphSpec(python=IN_PROGRAM.python, description=worker.description)
        self._added[name] = Listing(spec, {version.label: version})
        self.listings = self.listings | self._added
        self._ruled_out.clear()

    def listing(self, graph: str) -> Listing:
        if graph not in self.listings:
            raise not_found("graph")
        return self.listings[graph]

    def versions_for(self, row: RunRow, start: Start) -> list[Version]:
        """The versions that may be able to continue a run, the closest to its own first."""
        if (listing := self.listings.get(row.graph)) is None:
            return []
        versions = [each for each in listing.versions.values() if each.shape == start.shape]
        if start.source.supervisor and not any(each.source == start.source for each in versions):
            # A supervisor's config is stored with its run, but the code that it imports may have gone.
            with contextlib.suppress(SluicewayError):
                stored = self.built("", start.source.supervisor)
                if stored.shape == start.shape:
                    versions = [stored]
        if start.source.supervisor:  # the file may have given its label to other instructions
            versions = [each for each in versions if each.source == start.source] or versions
        versions.sort(key=lambda v: (v.label != row.version, v.code != start.code, v.source != start.source))
        ruled_out = self._ruled_out.get((row.tenant, row.id), ())
        return [each for each in versions if each.label not in ruled_out]

    def what_changed(self, row: RunRow, start: Start) -> str | None:
        """How the graph's present version differs in shape from the one that the run began on."""
        if row.graph not in self.listings or not start.parts:
            return None
        return _difference(start.parts, self.listings[row.graph].named(None).parts)

    def rule_out(self, row: RunRow, version: Version) -> None:
        """Until the graphs are loaded again, remember that this version cannot continue this run."""
        self._ruled_out.setdefault((row.tenant, row.id), set()).add(version.label)

    def reconsider(self, row: RunRow) -> None:
        self._ruled_out.pop((row.tenant, row.id), None)

    def _listing(self, spec: GraphSpec, folder: Path) -> Listing:
        sources = spec.versions or {"": VersionSpec(python=spec.python, supervisor=spec.supervisor)}
        versions = [
            self._version(label, each, build(each, folder), folder) for label, each in sources.items()
        ]
        return Listing(spec, {each.label: each for each in versions})

    def _version(self, label: str, spec: VersionSpec, worker: Worker, folder: Path) -> Version:
        for part in worker._walk():
            part._prepare(folder)
        if self._timeouts:
            _check_callees(worker, self._timeouts)
        source, shape = msgspec.structs.replace(spec, weight=1), worker._shape()
        code = code_digest.of_all(each for part in worker._walk() for each in part._code())
        label = label or fingerprint((stated(source), shape))[:8]
        return Version(label, source, shape, code, worker, spec.weight, worker._labels())


def version_gone(row: RunRow, problem: str | None) -> Refusal:
    return Refusal(
        409,
        VERSION_GONE,
        f"This run began on version {row.version} of `{row.graph}`, which has been changed or removed"
        f"{f': {problem}' if problem else ''}."
        " Put that version back (under any name, and a weight of 0 will do), or cancel the run.",
    )


def _difference(old: list[tuple[str, str, str]], new: list[tuple[str, str, str]]) -> str | None:
    before, after = (
        [(f"the {kind} `{name}`" if name else f"the {kind}", outline) for kind, name, outline in each]
        for each in (old, new)
    )
    was, now = (Counter(name for name, _ in each) for each in (before, after))
    changes = [f"{name} is gone" for name in was - now] + [f"{name} is new" for name in now - was]
    if changes:
        return ", ".join(changes[:CHANGES_SHOWN])
    for (first, _), (second, _) in zip(before, after, strict=True):
        if first != second:
            return f"{second} now comes before {first}"
    changed = (each[0] for each, other in zip(before, after, strict=True) if each != other)
    return next((f"{name} has other edges, members, writes or options" for name in changed), None)


def _check_callees(worker: Worker, timeouts: Timeouts) -> None:
    for section, name in sorted({callee for part in worker._walk() for callee in part._callees()}):
        if timeouts((section, name)) is None:
            log.warning("A graph calls `%s`, which is not in `%s`. Those calls will fail.", name, section)
    for outer in worker._walk():
        for inner in outer._walk() if outer._timeout else ():
            limits = [(inner.name, inner._timeout), *((each[1], timeouts(each)) for each in inner._callees())]
            for name, seconds in limits:
                check_timeout(outer.name, outer._timeout, name, seconds)
