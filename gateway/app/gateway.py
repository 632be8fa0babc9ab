"""Starting and stopping a gateway, with or without an HTTP server in front."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from sluiceway.gateway.admin.parts import AdminParts
from sluiceway.gateway.app import replicas
from sluiceway.gateway.app.config import Config, load_config
from sluiceway.gateway.app.jobs import BackgroundJobs
from sluiceway.gateway.app.parts import Parts
from sluiceway.gateway.app.reloading import LastGood, stamp_of
from sluiceway.gateway.app.telemetry import Telemetry
from sluiceway.gateway.upstreams.peers import Peers
from sluiceway.policy.registry import Policies, PolicyFolder
from sluiceway.policy.tenants import Tenants
from sluiceway.store.store import Store, open_store

RUN_GRACE_SECONDS = 5


class Gateway(Parts):
    def __init__(
        self,
        config: Config,
        config_path: Path | None,
        store: Store,
        policies: PolicyFolder | Policies,
        peers: Peers | None = None,
    ) -> None:
        self.tenants: Tenants | None = None
        """A sidecar has its one policy and no more."""
        if isinstance(policies, PolicyFolder):
            self.tenants = Tenants(policies, store.db, store.keyring)
            policies = self.tenants.policies
        super().__init__(config, config_path, store, policies, peers or Peers())
        if self.tenants:
            self.authority.catch_up = self.tenants.catch_up
            self.provide(self.tenants)
        self.jobs = BackgroundJobs(self, self.tenants)
        self.telemetry = Telemetry(self)
        shown = self.ledger, self.runtime, self.inbox, self.problems, self.telemetry.scrape
        self.provide(AdminParts(self.server, store, self.authority, self.sign_on, *shown))

    def last_good(self) -> LastGood:
        files = self.tenants.folder.policies.by_tenant.values() if self.tenants else ()
        return LastGood(self.config, self.jobs.config.applied, [*files])


@contextlib.asynccontextmanager
async def open_gateway(
    config_path: Path,
    *,
    resume_runs: bool = True,
    peers: Peers | None = None,
    last_good: LastGood | None = None,
) -> AsyncIterator[Gateway]:
    """With `resume_runs`, this process also takes over the unfinished runs of dead ones."""
    stamp = stamp_of(config_path)  # taken first, so that an edit during a long start is not missed
    config, stamp, loaded = last_good or LastGood(load_config(config_path), stamp, [])
    policies = PolicyFolder(Path(config.policies))
    if starts_empty(config, config_path):
        with contextlib.suppress(OSError):  # reading it names the fault
            policies.folder.mkdir()
    policies.policies = Policies(loaded)
    # As on a reload, a folder that has gone holds no policies.
    policies.read({} if last_good and not policies.folder.exists() else policies.stamps())
    async with open_configured(
        config, config_path, policies, resume_runs=resume_runs, peers=peers
    ) as gateway:
        gateway.jobs.config.applied = stamp
        yield gateway


def starts_empty(config: Config, config_path: Path) -> bool:
    """Whether tenants are yet to come by API. Once any may exist, a lost folder may have held their rules."""
    is_usual = Path(config.policies) == config_path.absolute().parent / "policies"
    is_new = not (config.database or any(Path(config.data).glob("*")))
    return is_usual and is_new and bool(config.admin_token or config.oidc)


@contextlib.asynccontextmanager
async def open_configured(
    config: Config,
    config_path: Path | None,
    policies: PolicyFolder | Policies,
    *,
    resume_runs: bool = True,
    peers: Peers | None = None,
) -> AsyncIterator[Gateway]:
    replicas.check_settings(config)
    async with contextlib.AsyncExitStack() as stack:
        store = await stack.enter_async_context(open_store(Path(config.data), config.database))
        if peers is None or peers.is_first:  # which starts before the others
            await replicas.check_folder(config, store)
        gateway = Gateway(config, config_path, store, policies, peers)
        stack.push_async_callback(gateway.ledger.close)
        await gateway.authority.refresh(None)
        stack.push_async_callback(gateway.limiter.close)
        if gateway.broadcasts:
            stack.push_async_callback(gateway.broadcasts.close)
        stack.push_async_callback(gateway.upstreams.close)
        await stack.enter_async_context(gateway.telemetry.running())
        await gateway.redactor.start()
        stack.push_async_callback(gateway.redactor.close)
        stack.push_async_callback(gateway.close_adapters)
        stack.push_async_callback(gateway.pipeline.close)
        gateway.configure(config)
        await gateway.runtime.edits.catch_up()
        temporal = None
        if config.temporal and resume_runs:
            temporal = replicas.link_to_temporal(config.temporal, store, gateway.runtime)
            stack.push_async_callback(temporal.close)
        stack.push_async_callback(gateway.runtime.close, RUN_GRACE_SECONDS)
        stack.push_async_callback(gateway.scorer.close)
        await stack.enter_async_context(
            gateway.jobs.running(resume_runs, temporal.keep_connected if temporal else None)
        )
        if config.tiktoken:
            gateway.models.counter.load_in_background()
        yield gateway
