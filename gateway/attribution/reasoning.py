"""Which run a request belongs to and which agent made it. Nothing here waits or writes.

The evidence, strongest first: a header that names the user's request; an id that the gateway saw issued; a
history that has grown by a step that the gateway saw; a text that exactly one run is expecting; what is left
of a history that was trimmed or summarised; the fingerprint of an agent that has been named before. A
history that fits several runs goes on with one that no other request has taken. A text that fits several is
joined to none, but counts toward the caps of one.
"""

from sluiceway.gateway.attribution.by_history import ByHistory
from sluiceway.gateway.attribution.by_task import ByTask
from sluiceway.gateway.attribution.placement import FIRST_AGENT, Placement
from sluiceway.gateway.attribution.runs import (
    AgentPosition,
    Run,
)
from sluiceway.gateway.attribution.search import Search
from sluiceway.store.database import Tx


def place(tx: Tx, placement: Placement) -> None:
    search, turn, fingerprint = Search(tx, placement), placement.request.turn, placement.fingerprint
    history, tasks = ByHistory(search), ByTask(search)
    if turn.is_relayed:
        found = tasks.by_task() or history.by_answer() or history.by_id()
    elif turn.is_fresh:
        found = history.by_prompt() or tasks.by_task()
    else:
        found = history.by_id() or history.by_step() or history.by_answer() or tasks.by_task()
    found = found or history.by_call() or history.by_summary() or tasks.by_session()
    placement.is_joined = found is not None
    if found is None:
        run = _own_run(search)
        found = run, run.positions.get(fingerprint.whole) or search.doubtful or _first_position(search)
    placement.run, placement.position = run, position = found
    if position.fingerprint == fingerprint and fingerprint.whole not in run.positions:
        run.place(position)
        placement.is_changed = True
    if turn.is_fresh or placement.is_changed:
        placement.keeps_ids = search.known(fingerprint.tools).keeps_ids


def _own_run(search: Search) -> Run:
    """A new run, unless the request names one that is known."""
    placement, named = search.placement, search.named
    if named and (run := placement.evidence.run(search.tx, named)):
        return run
    turn, is_subagent = placement.request.turn, placement.request.session.is_subagent
    run = placement.new_run(named or placement.caller.run_id, has_input=_begins(search))
    is_midway = bool(search.doubtful or turn.ids or turn.observed or turn.is_relayed or is_subagent)
    run.is_fragment = is_midway and not placement.caller.run_named
    run.may_be_called = _begins(search) and search.may_be_called and not named
    return run


def _begins(search: Search) -> bool:
    request = search.placement.request
    return request.turn.is_fresh and search.doubtful is None and not request.session.is_subagent


def _first_position(search: Search) -> AgentPosition:
    request, fingerprint = search.placement.request, search.placement.fingerprint
    can_act = bool(request.tools) or request.writes_calls
    if not (can_act or (request.brief and request.continues)):
        return search.position(None)
    known, delegates = search.known(fingerprint.whole), search.delegates()
    leads = _begins(search) and (delegates or known.leads)
    if _begins(search) and can_act:
        search.learn(fingerprint.whole, begins=True, leads=leads)
        search.placement.is_urgent |= not known.begins
    return search.position(
        search.name_of(fingerprint, by_tools=delegates) or (FIRST_AGENT if leads else None)
    )
