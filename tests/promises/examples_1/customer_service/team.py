"""Customer service with five agents: intent, order lookup, after-sales, calming and handover."""

from sluiceway import Agent, Context, Graph, Member, Supervisor, Text, node, tool

STYLE = "You work for an online shop. Write in the customer's language, in at most three sentences."
ORDERS = {
    "A1001": {"item": "kettle", "total": 59.0, "parcel": "delivered on Monday", "returnable": True},
    "A1002": {"item": "desk lamp", "total": 32.5, "parcel": "due in two days", "returnable": True},
    "A1006": {"item": "blender", "total": 88.0, "parcel": "delivered 95 days ago", "returnable": False},
}


def find_order(number: str) -> dict[str, object]:
    """Get an order's item, total and parcel, and whether it may still be returned."""
    if number not in ORDERS:
        raise LookupError("There is no order with this number.")
    return ORDERS[number]


@tool(side_effect=True, approval=True)
def refund(number: str) -> str:
    """Pay an order back in full."""
    order = find_order(number)  # the rules and the amount are the shop's, whatever the model says
    if not order["returnable"]:
        raise ValueError("This order can no longer be returned.")
    return f"Refunded ${order['total']:.2f}: receipt R-{number}."


class Case(Text):
    intent: str


@node(writes="output")
async def open_ticket(intent: str, ctx: Context) -> str:
    """The person who takes over gets a packet, so that the customer has to repeat nothing."""
    packet = {"intent": intent, "context": await ctx.history(), "route": ctx.route, "actions": ctx.actions}
    await ctx.put("handovers", ctx.run_id, packet)
    return "A colleague will take over from here. 已为您转接人工客服。"


order_lookup = Agent("fast", f"{STYLE} State only what the tools say.", tools=[find_order])
after_sales = Agent(
    "fast",
    f"{STYLE} Look the order up before you refund it. Hand back what you cannot settle.",
    tools=[find_order, refund],
    hand_back=True,
)
calming = Agent("fast", f"{STYLE} Name what went wrong, apologise once, and promise nothing.")
summary = Agent("fast", "Tell a colleague, in two sentences, what the customer wants.", name="summary")
handover = Graph(Case, node(summary, writes="intent", sees="conversation"), open_ticket)

support = Supervisor(
    "fast",
    {
        "order_lookup": Member(order_lookup, "What is in an order, and where its parcel is", final=True),
        "after_sales": Member(after_sales, "Refunds", final=True),
        "calming": Member(calming, "Calms an angry customer", final=True),
        "handover": Member(handover, "Brings in a person", final=True, sees="conversation"),
    },
    instruction=(
        "Give what the customer wants to the member whose job it is. If they are angry, call calming as well."
        " If a task is handed back, call handover. Join the members' replies, in the customer's language."
    ),
    name="intent",
)
