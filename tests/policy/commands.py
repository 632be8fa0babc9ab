"""Running a command in this process, where the process is not what is being tested."""

import asyncio

from click.testing import CliRunner

from sluiceway.cli.main import main
from tests.support.site import Finished


async def command(site, *arguments, stdin="", **environment):
    """Stop the site's gateway first if the command opens the data, as two of them would share its locks."""
    words = [*map(str, arguments), "--config", str(site.config_path)]
    done = await asyncio.to_thread(CliRunner().invoke, main, words, stdin, environment, False)
    return Finished(done.exit_code, done.stdout, done.stderr)
