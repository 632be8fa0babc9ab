from sluiceway import Context, Graph, Personal, State, node


class Refund(State):
    input: str
    customer: Personal[str]
    receipt: str
    output: str


@node(writes="customer")
async def identify(input: str, ctx: Context) -> str:
    return await ctx.chat("fast", input, instruction="Reply with only the customer's name.")


@node(writes="receipt")
async def review(customer: str, ctx: Context) -> str:
    receipt = await ctx.chat("fast", "Number the receipt.")
    await ctx.approve("Refund this customer?", {"customer": customer, "amount": 80.5})
    return receipt


@node(writes="output", side_effect=True)
def pay(customer: str, receipt: str) -> str:
    return f"Refunded {customer} under {receipt}."


graph = Graph(Refund, identify, review, pay)
