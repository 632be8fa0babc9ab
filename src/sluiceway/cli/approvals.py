"""`approvals`, `approve` and `reject`. They call a gateway, since approvers decide under their own keys."""

import asyncio
import json
import os
from typing import Any
from urllib.parse import quote

import aiohttp
import click

from sluiceway.cli.options import DEFAULT_PORT, hand_over_to_subcommand, json_option
from sluiceway.cli.output import print_json
from sluiceway.conversation.values import string
from sluiceway.store.errors import SluicewayError

url_option = click.option(
    "--url",
    envvar="SLUICEWAY_URL",
    default=f"http://127.0.0.1:{DEFAULT_PORT}",
    show_default=True,
    metavar="URL",
    help="The gateway, also read from SLUICEWAY_URL.",
)
tenant_option = click.option(
    "--tenant", metavar="NAME", help="Which tenant, for an OIDC token whose holder approves for several."
)


@click.group(invoke_without_command=True)
@url_option
@tenant_option
@json_option
def approvals(url: str, tenant: str | None, as_json: bool) -> None:
    """List what waits for the approver whose key or OIDC token is in SLUICEWAY_KEY, with real values."""
    if hand_over_to_subcommand():
        return
    waiting = _call(url, tenant, "")["data"]
    if as_json:
        print_json(waiting)
        return
    for each in waiting:
        named = ("graph", "run_id", "agent", "user", "thread")
        facts = (f"{name} {each[name]}" for name in named if each.get(name))
        lines = [f"{each['id']}  {each['prompt']}", f"  {', '.join(facts)}, asked {each['asked_at']}"]
        if each["arguments"] is not None:
            lines.append(f"  {json.dumps(each['arguments'], ensure_ascii=False)}")
        lines += [f"  {reason['text']}" for reason in each["reasons"]]
        for said in each.get("said_since", ()):
            if said["role"] == "user" or not said["run"]:  # what people wrote, without the graph's answers
                who = "The customer" if said["role"] == "user" else "A colleague"
                lines.append(f"  {who} has since said: {said['content']}")
        for line in lines:
            click.echo(_visible(line))
    if not waiting:
        click.echo("Nothing is waiting.")


@approvals.command()
@click.argument("approval", metavar="ID")
@url_option
@tenant_option
@json_option
def approve(approval: str, url: str, tenant: str | None, as_json: bool) -> None:
    """Approve a held tool call or a graph's pause."""
    _decide(url, tenant, approval, {"approve": True}, as_json)


@approvals.command()
@click.argument("approval", metavar="ID")
@click.option(
    "--note", metavar="TEXT", help="Why. The app or the model is told, so it may reach the customer."
)
@url_option
@tenant_option
@json_option
def reject(approval: str, note: str | None, url: str, tenant: str | None, as_json: bool) -> None:
    """Reject a held tool call or a graph's pause."""
    _decide(url, tenant, approval, {"approve": False, "answer": note}, as_json)


def _decide(url: str, tenant: str | None, approval: str, decision: dict[str, Any], as_json: bool) -> None:
    answer = _call(url, tenant, f"/{quote(approval, safe='')}", decision | {"wait": False})
    if as_json:
        print_json(answer)
    else:
        click.echo(_visible(f"{'Approved' if decision['approve'] else 'Rejected'} {approval}."))
        if answer.get("id") == approval and answer.get("status") == "approved":  # else it is a graph's run
            click.echo("If the app has stopped waiting, the call is made only when the app asks again.")


def _call(url: str, tenant: str | None, path: str, body: object = None) -> Any:
    if not (key := os.environ.get("SLUICEWAY_KEY", "").strip()):
        raise SluicewayError(
            "Set SLUICEWAY_KEY to an approver's key. `sluiceway key new --approver` makes one."
        )
    address = f"{url.rstrip('/').removesuffix('/v1')}/v1/approvals{path}"
    query = {} if tenant is None else {"tenant": tenant}

    async def call() -> Any:
        method, headers = "POST" if body else "GET", {"authorization": f"Bearer {key}"}
        async with aiohttp.request(
            method, address, params=query, json=body, headers=headers, allow_redirects=False
        ) as reply:
            answer = await reply.json()
            if reply.status != 200:
                raise SluicewayError(string(answer, "error", "message") or f"{url} answered {reply.status}.")
            return answer

    try:
        return asyncio.run(call())
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise SluicewayError(
            f"No gateway answers at {url} ({type(error).__name__}). Name one with --url."
        ) from None


def _visible(line: str) -> str:
    """An outsider may have written it, and must not be able to hide or reorder any of it."""
    return "".join(each if each.isprintable() else f"<U+{ord(each):04X}>" for each in line)
