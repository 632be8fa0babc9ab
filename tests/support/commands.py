"""Running a command in this process, where the process is not the point."""

import asyncio

from click.testing import CliRunner

from sluiceway.cli.main import main
from tests.support.site import Finished


async def command(site, *arguments, **environment):
    """Stop a gateway that serves from this process first: DuckDB locks its file by process."""
    given = ["--config", str(site.config_path), *map(str, arguments)]
    result = await asyncio.to_thread(CliRunner().invoke, main, given, env=environment, catch_exceptions=False)
    return Finished(result.exit_code, result.stdout, result.stderr)
