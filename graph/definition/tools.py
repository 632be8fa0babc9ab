"""Functions that agents and nodes call, and the skills that an agent loads when it needs them."""

import asyncio
import functools
import inspect
import typing
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, NamedTuple, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from sluiceway.graph.codec import decode, fingerprint, plain
from sluiceway.graph.definition.dialogue import Function
from sluiceway.graph.definition.parts import Part, check_name
from sluiceway.graph.definition.run_info import RunInfo
from sluiceway.graph.errors import GraphError, Incompatible
from sluiceway.graph.execution import guarding
from sluiceway.graph.execution.concurrency import invoke
from sluiceway.graph.execution.durable import accepted, once, wait_for
from sluiceway.graph.execution.effects import effect, was_side_effect
from sluiceway.graph.execution.frame import Frame, StepRecorder
from sluiceway.graph.execution.thread_limits import reserved_for
from sluiceway.graph.identity import names_in, without_defaults
from sluiceway.graph.storage.approvals import Answer
from sluiceway.graph.storage.journal import JournalEntry
from sluiceway.graph.user_types.parameters import Parameters
from sluiceway.graph.user_types.user_type import result_codec
from sluiceway.policy.tool_calls import Reason, ToolCall

P = ParamSpec("P")
R = TypeVar("R")

REPEAT = "`{}` has already run with these arguments in this run. Run it again, as a repeat?"


class Options(TypedDict, total=False):
    name: str
    side_effect: bool
    approval: bool
    timeout: float
    repeatable: bool


class ModelCall(NamedTuple):
    """What is known of a call that a model made."""

    fingerprints: tuple[str, ...]
    is_repeat: bool


class Tool(Part, Generic[P, R]):
    """Still callable as the plain function, so it can be tested alone."""

    _kind = "tool"
    _server = ""

    def __init__(self, function: Callable[P, R], **options: Unpack[Options]) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise GraphError(f"A tool has no option `{min(unknown)}`.")
        self._function = function
        self.name = options.get("name") or name_of(function)
        self._side_effect = options.get("side_effect", False)
        self._approval = options.get("approval", False)
        self._timeout = options.get("timeout")
        self._repeatable = options.get("repeatable", False)
        self.description = inspect.getdoc(_behind(function)) or ""
        self._hints = hints_of(function)
        self._returns = result_codec(returned_by(function))
        self._run_parameters = [name for name, hint in self._hints.items() if hint is RunInfo]
        if any(RunInfo in getattr(hint, "__bases__", ()) for hint in self._hints.values()):
            raise GraphError(
                f"The tool `{self.name}` cannot take a Context. Use `RunInfo` for the tenant and the user."
            )
        check_name(self.name, "tool")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def _outline(self) -> object:
        return self._side_effect, self._approval

    def _code(self) -> Sequence[object]:
        return [self]

    @functools.cached_property
    def _parameters(self) -> Parameters:
        """What a model may fill in. What `functools.partial` has bound is not its to see or to change."""
        bound = self._function.keywords if isinstance(self._function, functools.partial) else ()
        return Parameters(inspect.signature(self._function), self._hints, {*bound, *self._run_parameters})

    @functools.cached_property
    def _offer(self) -> Function:
        try:
            return Function(self.name, self.description, self._parameters.schema)
        except TypeError as error:
            raise GraphError(f"A model cannot fill in the arguments of `{self.name}`: {error}") from None

    def _schema_digest(self) -> str:
        """It shows a changed limit or alias, which may come from a setting and not from the code."""
        try:
            return fingerprint(self._parameters.schema)
        except TypeError:
            return ""

    def _parse(self, arguments: str) -> dict[str, Any]:
        """Raises ValueError where a model's arguments do not fit."""
        return self._parameters.read(arguments)

    def _arguments_at(self, frame: Frame, arguments: str) -> dict[str, Any]:
        """As `_parse`. A default such as a new id is journaled, so that an approval still covers the call."""
        journal, key, codec = frame.run.journal, f"{frame.key}=arguments", self._parameters.codec
        if recorded := journal.find(key):
            return dict(codec.load(recorded.value))
        parsed = self._parse(arguments)
        if not (self._approval or guarding.is_guarded(frame, self.name, self._server)):
            return parsed
        # A field that has lost its name would be ignored, and the tool would get its default.
        shown = frame.run.shown_at(frame.key)
        if shown and (lost := (names_in(shown[-1]) & names_in(decode(arguments))) - names_in(plain(parsed))):
            raise ValueError(f"there is no `{min(lost)}`")
        if plain(parsed) != plain(self._parse(arguments)):
            journal.note(JournalEntry(key, "branch", codec.dump(parsed)))
        return parsed

    def _stated(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: each for name, each in values.items() if not self._parameters.is_default(name, each)}

    def _fingerprint(self, values: dict[str, Any]) -> str:
        """Of a call, however its arguments are spelt. What `functools.partial` has bound counts too."""
        function = self._function
        bound = (
            [*function.args, *function.keywords.values()] if isinstance(function, functools.partial) else []
        )
        stated = without_defaults(self._stated(values), normalized=True)
        return fingerprint((self.name, stated, [each for each in bound if type(each) in (str, int)]))

    def _require_unasked(self, frame: Frame, misfit: ValueError) -> None:
        """Arguments that do not fit are the caller's mistake, unless earlier code took them."""
        if not frame.run.journal.has_begun(frame.key):
            self._last_answer(frame)
            if not frame.run.shown_at(frame.key):
                return
        raise Incompatible(f"`{self.name}` was called with arguments that no longer fit it ({misfit})")

    async def _call(self, frame: Frame, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A use by a node, whose arguments have not been through `_parse`."""
        journal = frame.run.journal
        if journal.is_new(frame.key) or (frame.key not in journal.entries and frame.run.shown_at(frame.key)):
            try:
                self._parameters.check_limits(self._parameters.bind(args, kwargs).arguments)
            except ValueError as error:
                self._require_unasked(frame, error)
                raise
        return await self._use(frame, args, kwargs)

    async def _use(
        self, frame: Frame, args: Sequence[Any], kwargs: dict[str, Any], by_model: ModelCall | None = None
    ) -> Any:
        run = frame.run
        call = self._parameters.bind(args, kwargs)
        values = {k: v for k, v in call.arguments.items() if k not in self._run_parameters}
        arguments = asked = plain(values)
        fresh = run.journal.is_new(frame.key)
        span = StepRecorder(frame, self.name, "tool")
        info = RunInfo(span.inside() if fresh else frame, frame.key)  # only a fresh call has a step
        call.arguments.update(dict.fromkeys(self._run_parameters, info))
        self._parameters.fill_defaults(call.arguments)
        call.signature.bind(*call.args, **call.kwargs)  # a missing argument fails before any intent is stored

        async def work() -> Any:
            await guarding.note_use(frame, self.name)
            async with asyncio.timeout(self._timeout):
                return await invoke(self._function, *call.args, **call.kwargs)

        try:
            if fresh:
                await run.services.authority.require(frame.caller, "tools", self.name)
            is_guarded = guarding.is_guarded(frame, self.name, self._server)
            reasons = (
                await guarding.reasons_to_hold(frame, ToolCall(self.name, arguments, server=self._server))
                if is_guarded
                else []
            )
            # A person who has been asked has the last word, whatever has changed since.
            was_asked = run.shown_at(frame.key) if is_guarded else run.journal.answers_at(frame.key)
            if (
                self._approval
                or reasons
                or (was_asked and (is_guarded or not run.journal.has_begun(frame.key)))
            ):
                corrected = self._approved(frame, values, bool(by_model and by_model.is_repeat), reasons)
                call.arguments.update(corrected)
                values, arguments = values | corrected, arguments | plain(corrected)
            journaled: Callable[..., Awaitable[Any]] = once
            if self._side_effect or was_side_effect(frame, self.name, self._function):
                known_by = {self._fingerprint(values), *(by_model.fingerprints if by_model else ())}
                journaled = functools.partial(
                    effect,
                    function=self._function,
                    fingerprints=() if self._repeatable else tuple(sorted(known_by)),
                    by_model=bool(by_model),
                )
            async with reserved_for(self._function if fresh else None):
                result = await journaled(frame, work, self._returns, name=self.name, arguments=arguments)
        except Exception as error:
            if fresh and frame.key in run.journal.entries:
                run.journal.note(None, span.fail(error))
            raise
        if fresh:
            snapshot = {"arguments": arguments, "result": plain(result)}
            if frame.key in run.corrections:
                snapshot["arguments_before_correction"] = asked
            run.journal.note(None, span.end(snapshot=snapshot))
        return result

    def _last_answer(self, frame: Frame) -> Answer | None:
        """A rejection stands, whatever a deploy has made of the call's details since."""
        frame.run.corrections.pop(frame.key, None)
        answers = frame.run.journal.answers_at(frame.key)
        answer = accepted(answers[-1], self.name) if answers else None
        if answer and answer.arguments:
            frame.run.corrections[frame.key] = answer.arguments
        return answer

    def _approved(
        self, frame: Frame, values: dict[str, Any], is_repeat: bool, reasons: list[Reason]
    ) -> dict[str, Any]:
        """Pause for an approver unless the call has begun, and return the arguments that they corrected."""
        journal, correct = frame.run.journal, functools.partial(self._parameters.corrected, values)
        answer = self._last_answer(frame)
        if frame.key in journal.entries:
            return {}
        if not journal.has_begun(frame.key):
            prompt = (REPEAT if is_repeat else "Run `{}`?").format(self.name)
            answer = wait_for(
                frame,
                "approval",
                self.name,
                prompt,
                values,
                check_correction=correct,
                stated=self._stated(values),
                reasons=reasons,
            )
        frame.run.corrections.pop(frame.key, None)
        if not (answer and answer.arguments):
            return {}
        frame.run.corrections[frame.key] = answer.arguments
        try:
            return correct(answer.arguments)
        except ValueError:
            raise Incompatible(f"an approver's correction no longer fits `{self.name}`") from None


class _MakesTool(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Tool[P, R]: ...


@overload
def tool(function: Callable[P, R], /, **options: Unpack[Options]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[Options]) -> _MakesTool: ...
def tool(function: Any = None, /, **options: Unpack[Options]) -> Any:
    """Make a function a tool, which policy governs by its name. Its docstring describes it to a model.

    With `side_effect` it never runs twice unasked. With `approval` a person approves each call's arguments.
    With `repeatable`, a model may run a side effect again with the same arguments.
    """
    return functools.partial(Tool, **options) if function is None else Tool(function, **options)


@dataclass(frozen=True)
class Skill:
    """An agent sees only the name and the description until it loads the rest."""

    name: str
    description: str
    instruction: str
    _: KW_ONLY
    tools: Sequence[Callable[..., Any]] = ()


def as_tool(function: Callable[..., Any]) -> Tool[..., Any]:
    return function if isinstance(function, Tool) else Tool(function)


def name_of(function: Callable[..., Any]) -> str:
    function = _behind(function)
    if isinstance(function, Part):
        return function.name
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    """A function's annotations. One that cannot be resolved counts as Any, and does not spoil the rest."""
    function = inspect.unwrap(_behind(function))
    if not inspect.isroutine(function):
        function = type(function).__call__
    hints: dict[str, Any] = {}
    for name, hint in getattr(function, "__annotations__", {}).items():
        holder = type("Holder", (), {"__annotations__": {name: hint}})
        try:
            hints |= typing.get_type_hints(
                holder, {}, getattr(function, "__globals__", {}), include_extras=True
            )
        except (NameError, TypeError, SyntaxError):
            hints[name] = Any
    return hints


def returned_by(function: Callable[..., Any]) -> Any:
    kind = hints_of(function).get("return", Any)
    return None if kind is type(None) else kind


def _behind(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.func if isinstance(function, functools.partial) else function
