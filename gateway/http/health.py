"""The probes. They are open, so they name no cause."""

from sluiceway.gateway.http.routing import route
from sluiceway.gateway.http.wire import Http


@route("/healthz", "GET", "HEAD")
async def healthz(http: Http) -> None:
    await http.reply({"status": "ok"})


@route("/readyz", "GET", "HEAD")
async def readyz(http: Http) -> None:
    """Ready means that the ledger can be written. Any other failing chore is only listed."""
    problems = http.gateway.upkeep.problems
    is_ready = "ledger" not in problems
    await http.reply(
        {"status": "ok" if is_ready else "unavailable", "failing": sorted(problems)}, 200 if is_ready else 503
    )


ROUTES = [healthz, readyz]
