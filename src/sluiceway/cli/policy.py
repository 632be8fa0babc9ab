"""`policy check`, `explain`, `test` and `schema`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import msgspec

from sluiceway.cli.opening import read_tenants
from sluiceway.cli.options import config_option, json_option
from sluiceway.cli.output import print_json, printable
from sluiceway.gateway.app.config import Config, load_config
from sluiceway.gateway.llm.settings import fallbacks_in
from sluiceway.gateway.sso.failures import LONG_TOKEN
from sluiceway.graph.spec import SupervisorSpec
from sluiceway.policy.decisions import USES, Kind
from sluiceway.policy.expectations import ASKS, Expectation, Question, run_expectations
from sluiceway.policy.lint import doubts
from sluiceway.policy.model import Policy
from sluiceway.policy.yaml_files import as_written, place
from sluiceway.store.errors import SluicewayError

NAMED = ("models", "agents", "mcp", "graphs")
SCHEMAS: dict[str, Any] = {"policy": Policy, "config": Config, "policy-test": list[Expectation]}


@click.group()
def policy() -> None:
    """Check, explain and test the policies of the files and of the admin API."""


@policy.command()
@config_option
@json_option
def check(config: Path, as_json: bool) -> None:
    """Check the config and every policy. Mistakes exit with 2; doubts are only printed."""
    settings = load_config(config, calls_out=False)
    known = read_tenants(settings)
    if problems := known.problems():
        raise SluicewayError("\n".join(problems))
    tenants = known.policies.by_tenant
    defined = {kind: list(getattr(settings, kind)) for kind in NAMED}
    needs = needs_of_graphs(settings)
    warnings = [
        str(known.document(name).mistake(at, doubt))
        for name, loaded in tenants.items()
        for at, doubt in doubts(loaded.policy, defined, needs, fallbacks_in(settings.models))
    ]
    warnings += weak_tokens(settings)
    if as_json:
        print_json(
            {"tenants": {name: loaded.version for name, loaded in tenants.items()}, "warnings": warnings}
        )
        return
    for warning in warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
    click.echo(f"The config and {len(tenants)} {'policy' if len(tenants) == 1 else 'policies'} are valid.")


def weak_tokens(config: Config) -> Iterator[str]:
    for name, token in ("admin_token", config.admin_token), ("metrics_token", config.metrics_token):
        if token and len(token) < LONG_TOKEN and not token.startswith("${"):
            yield f"{name} has under {LONG_TOKEN} characters, so it can be guessed or locked out."


def needs_of_graphs(config: Config) -> dict[str, list[tuple[Kind, str]]]:
    return {name: list(_needs(graph.supervisor)) for name, graph in config.graphs.items()}


def _needs(supervisor: SupervisorSpec | None) -> Iterator[tuple[Kind, str]]:
    """The models, agents and MCP servers that a supervisor in the config may call."""
    if supervisor:
        yield "models", supervisor.model
        for member in supervisor.members.values():
            if member.model:
                yield "models", member.model
            if member.agent:
                yield "agents", member.agent
            yield from (("mcp", server) for server in member.mcp)
            yield from _needs(member.supervisor)


def _ask_options(command: Callable[..., None]) -> Callable[..., None]:
    for field, ask in reversed(ASKS.items()):
        metavar = {"read": "NAMESPACE", "write": "NAMESPACE", "id": "ID", "webhook": "URL"}.get(field, "NAME")
        help_text = f"May it {USES[ask]} {metavar}?"
        command = click.option(f"--{field.replace('_', '-')}", metavar=metavar, help=help_text)(command)
    return command


@policy.command()
@click.argument("tenant")
@config_option
@click.option("--key", metavar="NAME", help="Ask as this key.")
@click.option("--agent", metavar="NAME", help="Ask as this proven agent.")
@_ask_options
@json_option
def explain(tenant: str, config: Path, as_json: bool, **asked: str | None) -> None:
    """Say whether a tenant may do one thing, and which rule decides. A denial is not a failure."""
    try:
        question = Question(tenant=tenant, **asked)
    except ValueError as error:
        raise click.UsageError(str(error).capitalize().replace("_", "-")) from None
    tenants = read_tenants(load_config(config, calls_out=False))
    decision = question.answer(tenants.policies)
    loaded, document = tenants.policies.of(tenant), tenants.document(tenant)
    node = document.find(*decision.path)
    facts = {"allowed": decision.allowed, "rule": decision.rule, "at": node and place(node)}
    if as_json:
        print_json(facts | {"mode": loaded.policy.mode, "policy_version": loaded.version})
        return
    where = f"at {facts['at']}" if node else f"which {document.path} leaves out"
    click.echo(printable(f"{'Allowed' if decision.allowed else 'Denied'} by {decision.rule}, {where}."))
    if loaded.policy.mode == "observe":
        click.echo("This policy is in observe mode, where most denials are recorded and not enforced.")


@policy.command()
@click.argument("files", nargs=-1, type=click.Path(path_type=Path))
@config_option
@json_option
def test(files: tuple[Path, ...], config: Path, as_json: bool) -> None:
    """Run expected decisions: FILES, or every *.test.yaml among the policies. A failure exits with 1."""
    tenants = read_tenants(load_config(config, calls_out=False))
    folder, policies = tenants.folder, tenants.policies
    paths = files or sorted(folder.folder.glob("*.test.y*ml"))
    outcomes = [outcome for path in paths for outcome in run_expectations(path, policies)]
    if not outcomes:
        raise SluicewayError(f"There are no expectations. Write some in {folder.folder}/NAME.test.yaml.")
    failed = [outcome for outcome in outcomes if not outcome.passed]
    if as_json:
        print_json({"passed": len(outcomes) - len(failed), "failed": [each._asdict() for each in failed]})
    else:
        for each in failed:
            click.echo(printable(f"{each.place}: expected {each.expected}, but got {each.decided}."))
        click.echo(f"{len(outcomes) - len(failed)} of {len(outcomes)} expectations hold.")
    click.get_current_context().exit(1 if failed else 0)


@policy.command()
@click.argument("kind", type=click.Choice(list(SCHEMAS)), default="policy")
@config_option
def schema(kind: str, config: Path) -> None:
    """Print the JSON Schema of a policy, of the config or of expectations, for editors."""
    described: dict[str, Any] = {
        "$schema": "https://json-schema.org/draft/2020-12/schema"
    } | msgspec.json.schema(SCHEMAS[kind])
    if root := described.get("$ref"):
        described["$defs"][root.rpartition("/")[2]]["patternProperties"] = {"^x-": {}}
    click.echo(msgspec.json.format(msgspec.json.encode(as_written(described))))
