"""A LangGraph graph behind the gateway. Run it twice: the thread is kept there, sealed.

pip install langchain-openai
export OPENAI_BASE_URL=http://127.0.0.1:8400/v1 OPENAI_API_KEY=<a tenant's key>
python support.py "Please refund order 7 and write to ann@example.com"
python support.py yes
sluiceway runs
"""

import sys

from langchain_openai import ChatOpenAI
from langgraph.config import get_store
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from sluiceway.integrations.langgraph import GatewayCallback, GatewaySaver, GatewayStore

model = ChatOpenAI(model="gpt-4o-mini")


def draft(state: MessagesState):
    return {"messages": model.invoke([("system", "Draft a short reply."), *state["messages"]])}


def send(state: MessagesState):
    reply = state["messages"][-1].content
    if interrupt(f"Send this? {reply}") != "yes":
        return {"messages": ("ai", "Not sent.")}
    get_store().put(("replies", "customer-17"), "latest", {"text": reply})
    return {"messages": ("ai", f"Sent: {reply}")}


builder = StateGraph(MessagesState).add_sequence([draft, send]).add_edge(START, "draft")
graph = builder.compile(checkpointer=GatewaySaver(), store=GatewayStore())

if __name__ == "__main__":
    config = {
        "callbacks": [GatewayCallback()],
        "configurable": {"thread_id": "t1", "sluiceway_user": "customer-17"},
    }
    is_waiting = graph.get_state(config).interrupts
    result = graph.invoke(Command(resume=sys.argv[1]) if is_waiting else {"messages": sys.argv[1]}, config)
    print(result["__interrupt__"][0].value if "__interrupt__" in result else result["messages"][-1].content)
