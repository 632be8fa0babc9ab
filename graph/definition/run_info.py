"""Who a run is for. Tools and nodes learn it from the runtime, and never from a model."""

from sluiceway.graph.codec import encode
from sluiceway.graph.execution.frame import Frame


class RunInfo:
    """A tool gets one by annotating a parameter with this class. A node's `Context` is one too."""

    def __init__(self, frame: Frame, place: str) -> None:
        self._frame = frame
        self._place = place

    @property
    def tenant(self) -> str:
        return self._frame.caller.tenant

    @property
    def user(self) -> str | None:
        return self._frame.caller.user

    @property
    def run_id(self) -> str:
        return self._frame.caller.run_id

    @property
    def thread(self) -> str | None:
        return self._frame.caller.thread

    @property
    def idempotency_key(self) -> str:
        """The same in every attempt at this node visit or tool call, for a service that drops repeats."""
        run = self._frame.run
        return run.scope.keys.digest("node", encode((run.row.id, run.start.span_id, self._place)))
