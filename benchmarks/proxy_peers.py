"""Other gateways, each with one worker, no database and nothing that calls home."""

import json
import os
import subprocess
import sys
from collections.abc import Awaitable, Callable

import psutil

from benchmarks.proxy_servers import Bench, Server, bearer
from benchmarks.traffic import MODEL

IN_NAMESPACE = "SLUICEWAY_BENCHMARK_NAMESPACE"
LITELLM_OFFLINE = (
    "LOCAL_MODEL_COST_MAP",
    "LOCAL_ANTHROPIC_BETA_HEADERS",
    "LOCAL_AUTOROUTER_PRESETS",
    "LOCAL_BLOG_POSTS",
    "LOCAL_POLICY_TEMPLATES",
    "TELEMETRY_DISABLED",
)
TENSORZERO_CONFIG = """
[gateway]
observability.enabled = false
[models.canned]
routing = ["canned"]
[models.canned.providers.canned]
type = "openai"
model_name = "{model}"
api_base = "{upstream}"
api_key_location = "none"
"""
TENSORZERO_SCRIPT = """
import signal, tensorzero
gateway = tensorzero._start_http_gateway(
    config_file="tensorzero.toml", clickhouse_url=None, postgres_url=None, valkey_url=None, async_setup=False
)
signal.pause()
"""
NGINX_CONFIG = """
daemon off; master_process off; user root; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  access_log off; keepalive_requests 1000000;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  upstream canned {{ server 127.0.0.1:{upstream}; keepalive 64; keepalive_requests 1000000; }}
  server {{
    listen 127.0.0.1:{port};
    location / {{
      proxy_pass http://canned; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    }}
  }}
}}
"""


def enter_own_network() -> None:
    """Start this command again in a new network namespace, which has nothing but its own loopback."""
    if IN_NAMESPACE not in os.environ:
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {IN_NAMESPACE: "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


async def litellm(bench: Bench, command: str) -> Server:
    key = "sk-" + os.urandom(24).hex()
    server = bench.add(Server("LiteLLM", bench.folder(), [bearer(key)], share=0.05))
    parameters = {"model": f"openai/{MODEL}", "api_base": _base_url(bench), "api_key": "sk-canned"}
    config = {"model_list": [{"model_name": MODEL, "litellm_params": parameters}]}
    (server.folder / "litellm.yaml").write_text(json.dumps(config))
    await server.start(
        [command, "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", server.port],
        {f"LITELLM_{name}": "True" for name in LITELLM_OFFLINE} | {"LITELLM_MASTER_KEY": key},
    )
    return server


async def portkey(bench: Bench, script: str) -> Server:
    if any(link.isup for name, link in psutil.net_if_stats().items() if name != "lo"):
        raise SystemExit("Portkey listens on every interface, so it may run only where loopback is alone.")
    headers = bearer("sk-canned") | {
        "x-portkey-provider": "openai",
        "x-portkey-custom-host": _base_url(bench),
    }
    server = bench.add(Server("Portkey", bench.folder(), [headers]))
    await server.start(["node", script, f"--port={server.port}", "--headless"], {"NODE_ENV": "production"})
    return server


async def tensorzero(bench: Bench, python: str) -> Server:
    server = bench.add(Server("TensorZero", bench.folder(), port=0, path="/openai/v1/chat/completions"))
    server.model = "tensorzero::model_name::canned"
    config = TENSORZERO_CONFIG.format(model=MODEL, upstream=_base_url(bench))
    (server.folder / "tensorzero.toml").write_text(config)
    await server.start(
        [python, "-c", TENSORZERO_SCRIPT],
        {"TENSORZERO_DISABLE_PSEUDONYMOUS_USAGE_ANALYTICS": "1", "TOKIO_WORKER_THREADS": "1"},
    )
    return server


async def nginx(bench: Bench, command: str) -> Server:
    server = bench.add(Server("nginx", bench.folder()))
    config = NGINX_CONFIG.format(port=server.port, upstream=bench.upstream.port)
    (server.folder / "nginx.conf").write_text(config)
    await server.start([command, "-p", server.folder, "-c", "nginx.conf", "-e", "stderr"])
    return server


def _base_url(bench: Bench) -> str:
    return f"http://127.0.0.1:{bench.upstream.port}/v1"


PEERS: dict[str, tuple[Callable[[Bench, str], Awaitable[Server]], str]] = {
    "litellm": (litellm, "the litellm command, in an environment of its own"),
    "portkey": (portkey, "Portkey's build/start-server.js"),
    "tensorzero": (tensorzero, "a Python that has the tensorzero package"),
    "nginx": (nginx, "the nginx command"),
}
