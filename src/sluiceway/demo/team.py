"""Customer service with five agents: intent, order lookup, after-sales, calming and handover."""

import re

from sluiceway import Context, Graph, HandBack, Member, Node, Rejected, Supervisor, Text, Worker, node, tool
from sluiceway.demo import agents, shop

pay_back = tool(shop.pay_back, side_effect=True, approval=True)


class Case(Text):
    advice: str


def is_chinese(text: str) -> bool:
    return re.search("[\u4e00-\u9fff]", text) is not None


@node(writes="output")
async def settle(advice: str, ctx: Context) -> str:
    """The agent only advises. The rules and the amount come from the shop, and a person approves."""
    if "ESCALATE" in advice:
        raise HandBack(advice.replace("ESCALATE", "").strip(" :`"))
    if not (asked := re.search(r"`?REFUND\W*(A\d{4})`?", advice)):
        return advice
    number, said = asked[1], advice.replace(asked[0], "").strip()
    if not shop.check_return(number).get("returnable"):
        raise HandBack(f"Order {number} cannot be refunded.")
    try:
        receipt = await ctx.call(pay_back, number, shop.ORDERS[number].total)
    except Rejected:
        raise HandBack(f"The refund of order {number} was not approved.") from None
    return f"{said}已退款，凭证号 {receipt}。" if is_chinese(said) else f"{said} Refunded: receipt {receipt}."


@node(writes="output")
async def open_ticket(input: str, advice: str, ctx: Context) -> str:
    """The person who takes over gets a packet, so that the customer has to repeat nothing."""
    packet = {
        "intent": advice,
        "task": input,
        "context": await ctx.history(),
        "route": ctx.route,
        "actions": ctx.actions,
    }
    await ctx.put("handovers", ctx.run_id, packet)
    if is_chinese(input):
        return "已为您转接人工客服，对方能看到之前的全部内容，无需重复。"
    return "A colleague will take over from here. They can see everything so far."


def customer_service(
    order_lookup: Worker = agents.order_lookup,
    after_sales: Worker = agents.after_sales,
    *,
    router: str | None = None,
    full_context: bool = False,
) -> Supervisor:
    """The intent agent supervises the other four. The first two may be remote agents."""

    def member(worker: Worker, description: str, wide: bool = full_context) -> Member:
        return Member(worker, description, final=True, sees="conversation" if wide else "task")

    def advised_by(worker: Worker) -> Node:
        return node(worker, writes="advice", sees="conversation")

    return Supervisor(
        agents.MODEL,
        {
            "order_lookup": member(order_lookup, agents.order_lookup.description),
            "after_sales": member(
                Graph(Case, advised_by(after_sales), settle), agents.after_sales.description
            ),
            "calming": member(agents.calming, agents.calming.description),
            "handover": member(
                Graph(Case, advised_by(agents.handover), open_ticket), agents.handover.description, wide=True
            ),
        },
        instruction=agents.INTENT,
        name="intent",
        description="Answers a shop's customers, in English and Chinese.",
        router=router,
    )


support = customer_service()
