"""The text of the demo's config and policies."""

import json
import os
from dataclasses import dataclass

from sluiceway.demo import stand_in
from sluiceway.metering.prices import listed_tariff
from sluiceway.metering.providers import provider_at, provider_named
from sluiceway.policy.identity import key_digest

CONFIG = """\
# Written by `sluiceway demo`. The addresses on 127.0.0.1 answer only while it runs.
admin_token: {admin_token}
tiktoken: false
upstreams:
  main: {upstream}
models:
  fast: {model}
  premium: {model}   # no policy allows it
agents:
  order_lookup: {{url: "{agent}"}}
mcp:
  shop: {{url: "{shop}/mcp"}}
graphs:
  support:
    versions:
      model:
        weight: {model_weight}
        supervisor: &team
          model: fast
          instruction: >-
            Give each part of the customer's message to the member whose job it is, one at a time, with what
            the others have found. Then join their answers, in the customer's language.
          members:
            calming:
              description: Anger, as in "furious", "awful" or "unacceptable". 生气、气死、太差
              model: fast
              instruction: Apologise once, in the customer's language, and promise nothing.
            order_lookup:
              description: Where an order is, tracking, delivery, arrival. 订单、快递、物流、发货、到哪
              agent: order_lookup
            after_sales:
              description: Refunds, returns, exchanges, repairs, invoices. 退款、退钱、退货、换货、维修、发票
              model: fast
              instruction: Check an order before you refund it. Hand back one that is too old to return.
              mcp: [shop]
              hand_back: true
            handover:
              description: A person or a manager, or a job that was handed back. 人工、真人、经理
              model: fast
              instruction: Say that a colleague will take over, in the customer's language.
      router:
        weight: {router_weight}
        supervisor: {{<<: *team, router: router}}
"""

POLICY = """\
tenant: {tenant}
keys:
  - {{name: web, sha256: "{web}"}}
  - {{name: ops, sha256: "{ops}", approver: true, console: true}}
allow: {{models: [fast], agents: [order_lookup], mcp: [shop], graphs: [support]}}
{budget}
limits: {{run_calls: 60, run_depth: 3}}
pii: {{upstream: reversible}}   # models see placeholders, and tools and the customer see the values
tools:
  track_parcel: {{untrusted: true}}   # anybody can write a delivery note
  send_invoice: {{targets: [to]}}
  pay_back: {{approval: true}}
agents:
  order_lookup: {{allow: {{tools: [track_parcel]}}}}
  after_sales: {{allow: {{tools: [check_return, pay_back, send_invoice]}}}}
"""
BUDGET = "budget: {month: 20, day: 5, run: 0.5}   # US dollars"
STAND_IN_BUDGET = "budget: {month: 100, day: 20, run: 0.1}   # US dollars"
NO_BUDGET = "# No budget: the model's price is not known."


@dataclass(frozen=True)
class Model:
    url: str
    name: str
    is_stand_in: bool = False

    @classmethod
    def stand_in_at(cls, origin: str) -> "Model":
        return cls(f"{origin}/v1", stand_in.NAME, is_stand_in=True)

    def has_price(self) -> bool:
        return listed_tariff(provider_named(provider_at(self.url)), self.name, None) is not None


def config_text(model: Model, urls: dict[str, str], admin_token: str, version: str) -> bytes:
    """All new runs go to `version`."""
    upstream: dict[str, object] = {"base_url": model.url, "timeout": 120}
    settings: dict[str, object] = {"upstream": "main", "model": model.name, "max_output": 4096}
    if model.is_stand_in:
        settings |= {"max_output": 256, "price": {"input": 10, "output": 30}}
    elif os.environ.get("OPENAI_API_KEY"):
        upstream["api_key"] = "${OPENAI_API_KEY}"
    return CONFIG.format(
        admin_token=json.dumps(admin_token),
        upstream=json.dumps(upstream),
        model=json.dumps(settings),
        model_weight=int(version == "model"),
        router_weight=int(version == "router"),
        **urls,
    ).encode()


def policy_text(tenant: str, keys: dict[str, str], model: Model) -> bytes:
    digests = {"web": key_digest(keys[tenant]), "ops": key_digest(keys[f"{tenant}-ops"])}
    budget = STAND_IN_BUDGET if model.is_stand_in else BUDGET if model.has_price() else NO_BUDGET
    return POLICY.format(tenant=tenant, budget=budget, **digests).encode()
