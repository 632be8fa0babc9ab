"""What `graphs:` in sluiceway.yaml holds. The descriptions become the JSON Schema that editors show."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

KeyPath = tuple[str | int, ...]
Reference = tuple[KeyPath, Literal["models", "agents", "mcp"], str]

Options = Annotated[dict[str, Any], Meta(description="Further request fields, such as `temperature`.")]

DEFAULT_HOPS = 25
_WEBHOOK_SECRET = re.compile(r"whsec_([A-Za-z0-9+/]{4}){8,}([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?")


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class MemberSpec(Section, frozen=True, kw_only=True):
    """A model with an instruction, a remote agent, another supervisor, or a graph written in Python."""

    description: Annotated[str, Meta(description="Tells the supervisor when to choose this member.")] = ""
    model: Annotated[
        str | None, Meta(description="A model, which is called with `instruction` and the task.")
    ] = None
    instruction: Annotated[str, Meta(description="The model's system message.")] = ""
    options: Options = {}
    mcp: Annotated[list[str], Meta(description="Servers from `mcp`, whose tools the model may use.")] = []
    agent: Annotated[str, Meta(description="A remote agent, from `agents`.")] | None = None
    supervisor: "SupervisorSpec | None" = None
    python: Annotated[str, Meta(description="`module:name` of a graph or an agent.")] | None = None
    approval: Annotated[bool, Meta(description="A person approves each task before it starts.")] = False
    photos: Annotated[bool, Meta(description="It is shown the photos that the user has sent.")] = True
    sees: Annotated[
        Literal["task", "conversation"],
        Meta(
            description="With `conversation`, the member also gets the thread, the run's input and other"
            " members' results. A model that a learned router chose gets the thread either way."
        ),
    ] = "task"
    returns: Annotated[
        Literal["result", "transcript"], Meta(description="`transcript` adds the member's tool calls.")
    ] = "result"
    hand_back: Annotated[bool, Meta(description="The member may say that a task is not its own.")] = False
    final: Annotated[
        bool | Literal["always"],
        Meta(
            description="If this member is chosen alone, its result is the run's output, which saves the"
            " supervisor's last call. With `always`, the answers of several such members are joined too."
        ),
    ] = False

    def __post_init__(self) -> None:
        _one_of(self, "model", "agent", "supervisor", "python")
        _check_import(self.python)
        if self.model is None and (self.instruction or self.options or self.mcp or self.hand_back):
            raise ValueError(
                "`instruction`, `options`, `mcp` and `hand_back` are for a member that has a `model`."
            )


class SupervisorSpec(Section, frozen=True, kw_only=True):
    """A model that hands tasks to members until it can answer."""

    model: Annotated[str, Meta(description="The model that chooses members.")]
    members: dict[str, MemberSpec]
    instruction: Annotated[str, Meta(description="The model's system message.")] = ""
    options: Options = {}
    max_hops: Annotated[
        int,
        Meta(
            description="How many tasks it may hand out in one run. One more fails the run as"
            " `hop_limit`, with the last result as its output."
        ),
    ] = DEFAULT_HOPS
    router: Annotated[str, Meta(description="A folder made by `router fit`. It decides first.")] | None = None
    unsure: Annotated[Literal["model", "ask"], Meta(description="Who decides when the router is unsure.")] = (
        "model"
    )
    question: Annotated[str, Meta(description="What `unsure: ask` asks the user.")] | None = None

    def __post_init__(self) -> None:
        if not self.members:
            raise ValueError("a supervisor needs at least one member.")
        for name in self.members:
            if problem := name_problem(name, "member"):
                raise ValueError(problem)
        if self.max_hops < 1:
            raise ValueError("`max_hops` must be at least 1.")
        if self.unsure == "ask" and self.router is None:
            raise ValueError("`unsure: ask` needs a `router`.")


class VersionSpec(Section, frozen=True, kw_only=True):
    """One version of a graph."""

    python: Annotated[str | None, Meta(description="`module:name`, as for a graph.")] = None
    supervisor: SupervisorSpec | None = None
    weight: Annotated[
        float, Meta(description="Its share of new threads. At 0 it only finishes its own runs.")
    ] = 1

    def __post_init__(self) -> None:
        _one_of(self, "python", "supervisor")
        _check_import(self.python)


class WebhookSpec(Section, frozen=True, kw_only=True):
    """Where each pause is announced."""

    url: Annotated[str, Meta(description="The address that gets a POST for each pause.")]
    secret: Annotated[str, Meta(description="Signs each notice: `whsec_`, then 24 or more bytes in base64.")]

    def __post_init__(self) -> None:
        if not self.url.startswith(("http://", "https://", "${")):
            raise ValueError("`url` must start with http:// or https://.")
        if not (self.secret.startswith("${") or _WEBHOOK_SECRET.fullmatch(self.secret)):
            raise ValueError('make the `secret` with: echo "whsec_$(openssl rand -base64 32)"')

    def __repr__(self) -> str:
        return "WebhookSpec(...)"  # the URL may hold a secret too


class GraphSpec(Section, frozen=True, kw_only=True):
    """One graph, or several versions of it that share its traffic."""

    description: Annotated[str, Meta(description="Describes the graph in its A2A card.")] = ""
    python: Annotated[str, Meta(description="`module:name`, imported from the config's folder.")] | None = (
        None
    )
    supervisor: SupervisorSpec | None = None
    versions: dict[str, VersionSpec] | None = None
    approval_timeout: Annotated[float, Meta(description="Seconds until a pause expires.")] | None = None
    webhook: WebhookSpec | None = None

    def __post_init__(self) -> None:
        _one_of(self, "python", "supervisor", "versions")
        _check_import(self.python)
        if self.versions is not None and not any(each.weight for each in self.versions.values()):
            raise ValueError("at least one version needs a `weight` above 0.")
        if self.approval_timeout == 0:
            raise ValueError("`approval_timeout` must be above 0. Leave it out to wait with no limit.")


def name_problem(name: str, what: str) -> str | None:
    """A name may be in any language. `/` is taken, since it joins the names in a route."""
    if 0 < len(name) <= 64 and name == name.strip() and not re.search(r"[/\x00-\x1f\x7f]", name):
        return None
    return f"{name!r} cannot name a {what}. Use 1 to 64 characters, with no `/` and no outer space."


def stated(value: object) -> object:
    """A spec without its defaults, whether or not they were spelt out. A release can then add keys to it."""
    if isinstance(value, dict):
        return {name: stated(each) for name, each in value.items()}
    if not isinstance(value, Section):
        return value
    defaults = {field.name: field.default for field in msgspec.structs.fields(value)}
    given = msgspec.structs.asdict(value)
    return {name: stated(each) for name, each in given.items() if each not in (defaults[name], {}, [])}


def supervisors(spec: SupervisorSpec | None) -> Iterator[SupervisorSpec]:
    """A supervisor, and those among its members at any depth."""
    if spec:
        yield spec
        for member in spec.members.values():
            yield from supervisors(member.supervisor)


def references(spec: GraphSpec) -> Iterator[Reference]:
    """Each model, agent and MCP server that a graph names, with its place inside the graph's own entry."""
    yield from _supervisor_references(spec.supervisor, ("supervisor",))
    for name, version in (spec.versions or {}).items():
        yield from _supervisor_references(version.supervisor, ("versions", name, "supervisor"))


def _supervisor_references(spec: SupervisorSpec | None, path: KeyPath) -> Iterator[Reference]:
    if spec is None:
        return
    yield (*path, "model"), "models", spec.model
    for name, member in spec.members.items():
        if member.model:
            yield (*path, "members", name, "model"), "models", member.model
        if member.agent:
            yield (*path, "members", name, "agent"), "agents", member.agent
        for number, server in enumerate(member.mcp):
            yield (*path, "members", name, "mcp", number), "mcp", server
        yield from _supervisor_references(member.supervisor, (*path, "members", name, "supervisor"))


def _one_of(section: Section, *fields: str) -> None:
    if sum(getattr(section, field) is not None for field in fields) != 1:
        *most, last = (f"`{field}`" for field in fields)
        raise ValueError(f"give exactly one of {', '.join(most)} and {last}.")


def _check_import(target: str | None) -> None:
    if target is not None and not re.fullmatch(r"[\w.]+:[\w.]+", target):
        raise ValueError(f"`python` must be module:name, such as order_flow:graph, not `{target}`.")
