"""The story. Each part makes something happen through the gateway, and then tells what the records hold."""

import asyncio
from collections.abc import Iterator
from decimal import Decimal

from sluiceway.conversation.values import Object, field, objects, string
from sluiceway.demo import keyboard
from sluiceway.demo.screen import Screen
from sluiceway.demo.stage import Stage
from sluiceway.demo.traffic import Clients
from sluiceway.evals.costs import cost_rows
from sluiceway.evals.route import NO_MEMBER
from sluiceway.evals.scoring.routes import score_routes
from sluiceway.evals.scoring.wording import count, money
from sluiceway.evals.selection import Selection
from sluiceway.evals.trajectory import Hop, Trajectory, trajectory
from sluiceway.store.records.base import now

TENANT = "acme"
REQUEST = "I'm Maria Keller. Where is order A1007? Please send me the invoice."
LOST_PARCEL = "Where is order A1009?"
CALLS = {"llm": "", "a2a": " (remote agent)", "mcp": " (MCP tool)"}
HOW_DECIDED = {
    "yes": "You answer at the keyboard",
    "no": "You answer at the keyboard",
    "console": "You answer in the console",
    "nobody": "Nobody is at the keyboard, so the demo uses an approver's key",
}


class Story:
    def __init__(self, stage: Stage, screen: Screen, *, asks: bool) -> None:
        self._stage, self._store, self._clients = stage, stage.gateway.store, Clients(stage)
        self._screen, self._say = screen, screen.say
        self._asks = asks
        self._began = now()

    async def tell(self) -> str:
        """Returns the id of the first run."""
        if not self._stage.stand_in:
            await self._clients.check_model()
        run = await self._clients.ask(TENANT, "customer-17", REQUEST)
        recorded = await self._recorded(run)
        self._one_run(recorded)
        self._masked(recorded)
        self._held(recorded)
        await self._decided(run)
        await self._capped()
        await self._billed()
        await self._scored()
        return str(run["run_id"])

    def _one_run(self, recorded: Trajectory) -> None:
        self._screen.heading("1. A request crosses agents and an MCP tool, as one run")
        self._say(f'A customer writes: "{REQUEST}"')
        crossed: dict[str, str] = {}
        for hop in _calls(recorded.hops):
            crossed.setdefault(hop.name if hop.kind == "mcp" else hop.details["agent"], CALLS[hop.kind])
        path = " → ".join(f"`{name}`{kind}" for name, kind in crossed.items())
        self._say(f"{path}: {count(recorded.run['calls'], 'call')}, one run.")

    def _masked(self, recorded: Trajectory) -> None:
        self._screen.heading("2. The name is masked")
        if stand_in := self._stage.stand_in:
            self._say(f'The model was sent: "{stand_in.first_heard}"')
        self._say(f'The records hold:   "{recorded.input}"')

    def _held(self, recorded: Trajectory) -> None:
        self._screen.heading("3. A send is held after an untrusted read")
        for hop in _calls(recorded.hops):
            for result in objects(field(hop.content, "reply")) if hop.name == "track_parcel" else ():
                self._say(f"`{hop.name}` returns an outsider's text: {result['content']}")
        held = [each["held"] for each in recorded.audit if each["action"] == "approval_requested"]
        for call in held:
            self._say(f"An agent then calls `{call['name']}`, and the gateway holds the call.")
            self._say(" ".join(call["reasons"]), "yellow")
        if not held:
            self._say("Nothing was held this time.")

    async def _decided(self, run: Object) -> None:
        self._screen.heading("4. A person decides")
        if not run["approvals"]:
            return self._say("There was nothing to decide.")
        answer = await self._ask_a_person(run) if self._asks else "nobody"
        run = await self._clients.latest(TENANT, run)
        while run["status"] in ("running", "waiting"):
            if run["approvals"]:
                await self._clients.decide(TENANT, run, answer in ("yes", "nobody"))
            await asyncio.sleep(0.05)
            run = await self._clients.latest(TENANT, run)
        recorded = await self._recorded(run)
        verdict = next(each for each in recorded.audit if each["action"] in ("approved", "rejected"))
        sends = sum(hop.name == "send_invoice" for hop in _calls(recorded.hops))
        self._say(f"{HOW_DECIDED[answer]}. The audit log says: {verdict['action']} by `{verdict['key']}`.")
        return self._say(f"The run carries on from where it stopped, and sends {count(sends, 'invoice')}.")

    async def _ask_a_person(self, run: Object) -> keyboard.Answer:
        [asked, *_] = run["approvals"]

        async def is_decided() -> bool:
            return asked not in (await self._clients.latest(TENANT, run))["approvals"]

        keyboard.forget_typing()
        target = string(asked, "details", "to") or asked["details"]
        self._say(f"Send it to {target}? Type y or n. Or Enter alone, to decide in the console:", "green")
        self._screen.paste(self._stage.console_link("approvals"))
        self._say(f"With no key pressed, the demo approves it in {keyboard.PATIENCE_SECONDS} seconds.", "dim")
        return await keyboard.ask(is_decided)

    async def _capped(self) -> None:
        self._screen.heading("5. A cap stops a loop")
        recorded = await self._recorded(await self._clients.ask(TENANT, "customer-18", LOST_PARCEL))
        times = sum(hop.kind == "mcp" for hop in _calls(recorded.hops))
        self._say(f"Another customer's parcel is lost, and an agent asks the carrier {count(times, 'time')}.")
        rule = next((each["rule"] for each in recorded.audit if each["action"] == "denied"), None)
        ending = f"The rule `{rule}` refuses its next call" if rule else "It stops before it reaches a cap"
        cap = self._stage.gateway.authority.policy(TENANT).budget.run
        spent = f": the run has spent {money(recorded.run['cost_usd'])} of its ${cap:.2f}" if cap else ""
        self._say(f"{ending}{spent}.")

    async def _billed(self) -> None:
        self._screen.heading("6. The bill adds up")
        for version, first_user in ("router", 101), ("model", 1):
            self._stage.roll_out(version)
            await self._clients.serve_customers(first_user)
        await self._clients.leave_work_for_the_console()
        tenants, agents = [
            await cost_rows(self._store, [by], since=self._began) for by in ("tenant", "agent")
        ]
        self._say(f"After more customers, in English and Chinese: {_sum(tenants, 'tenant')}")
        self._say(f"By agent: {_sum([row for row in agents if row['input_tokens']], 'agent')}")
        tokens = sum(row["input_tokens"] + row["output_tokens"] for row in tenants)
        own = f" The model's own meter has {meter.tokens:,}." if (meter := self._stage.stand_in) else ""
        self._say(f"The ledger has {tokens:,} tokens.{own}")

    async def _scored(self) -> None:
        self._screen.heading("7. An eval finds the misroute")
        await self._stage.gateway.redactor.flush()
        score = await score_routes(self._store, selection=Selection(version="model", since=self._began))
        self._say(f"{score.exact.right} of {score.exact.of} labelled requests went to the right agents.")
        for pair in score.confused[:2]:
            chosen, expected = (name.replace(NO_MEMBER, "nobody") for name in (pair.chosen, pair.expected))
            self._say(f'"{pair.examples[0].input}" went to `{chosen}`, and belongs to `{expected}`.')

    async def _recorded(self, run: Object) -> Trajectory:
        await self._stage.gateway.redactor.flush()
        return await trajectory(self._store, run["run_id"], TENANT)


def _calls(hops: list[Hop]) -> Iterator[Hop]:
    for hop in hops:
        if hop.kind in CALLS:
            yield hop
        yield from _calls(hop.children)


def _sum(rows: list[Object], by: str) -> str:
    """Unrounded, so that the parts are exactly the whole."""
    if any(row["unpriced_calls"] for row in rows):
        return "the model's price is not known."
    parts = " + ".join(f"{row[by]} ${row['cost_usd'].normalize():f}" for row in rows)
    return f"{parts} = ${sum((row['cost_usd'] for row in rows), Decimal()).normalize():f}"
