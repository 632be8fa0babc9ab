"""An OpenAI Agents SDK app behind the gateway.

export OPENAI_BASE_URL=http://127.0.0.1:8400/v1 OPENAI_API_KEY=<a tenant's key>
python triage.py "Is invoice 7 paid?"
sluiceway runs
"""

import sys

from agents import Agent, Runner, function_tool

from sluiceway.integrations.openai_agents import tagged

MODEL = "gpt-4o-mini"


@function_tool
def find_invoice(number: int) -> str:
    """Look an invoice up."""
    return f"Invoice {number} was paid on 3 March."


billing = Agent(name="billing", instructions="Answer about invoices.", model=MODEL, tools=[find_invoice])
shipping = Agent(name="shipping", instructions="Answer about parcels.", model=MODEL)
triage = Agent(
    name="triage", instructions="Hand over to a colleague.", model=MODEL, handoffs=[billing, shipping]
)

if __name__ == "__main__":
    # Without `tagged`, the gateway infers the run. Then set OPENAI_AGENTS_DISABLE_TRACING=1 yourself.
    result = Runner.run_sync(triage, sys.argv[1], run_config=tagged(user="customer-17"))
    print(result.final_output)
