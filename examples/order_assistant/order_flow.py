"""An order assistant: it works out the intent, then follows a fixed chain for it."""

import re

import shop

from sluiceway import (
    END,
    Agent,
    Breaker,
    Context,
    Graph,
    Personal,
    Rejected,
    Retry,
    Route,
    Router,
    State,
    branch,
    flow,
    node,
    parallel,
    sequence,
    then,
    tool,
)


class Product(State):
    name: str
    stock: int
    as_of: str = "now"


class Order(State):
    number: str
    customer: Personal[str]
    total: float
    refundable: bool
    parcel: str


class Assistant(State):
    input: str
    product: Product
    order: Order
    output: str


# Products. The shop's own functions become nodes as they are.

name_product = node(
    Agent("fast", "Reply with only the product's name, in English, in lower case and singular."),
    name="name_product",
    writes="product.name",
)
live_stock = node(
    shop.live_stock,
    reads="product.name",
    writes="product.stock",
    timeout=5,
    retry=Retry(1, backoff=0.2),
    breaker=Breaker(failures=4),
)
counted_stock = node(shop.counted_stock, reads="product.name", writes=["product.stock", "product.as_of"])
answer = Agent("fast", "Answer the customer briefly, in their language, from these facts only.")
describe_stock = node(answer, name="describe_stock", reads=["input", "product"])

product = flow(
    {
        name_product: live_stock,
        live_stock: then(describe_stock, on_error={Exception: counted_stock}),
        counted_stock: describe_stock,
        describe_stock: END,
    }
)


# Orders.


@node(writes="order.number")
async def order_number(input: str, ctx: Context) -> str:
    found = re.search(r"A\d{4}", input)
    while not found:
        found = re.search(r"A\d{4}", await ctx.ask("What is your order number? It looks like A1001."))
    return found[0]


look_up = parallel(
    node(tool(shop.find_order), writes=["customer", "total", "refundable"]),
    node(tool(shop.track_parcel), writes="parcel"),
)
order = sequence(order_number, look_up, node(answer, name="describe_order", reads=["input", "order"]))


# Refunds. A person approves the order number and the amount before any money moves.

pay_back = tool(shop.pay_back, side_effect=True, approval=True)


def is_refundable(refundable: bool) -> bool:
    return refundable


@node(writes="output")
async def refund_order(number: str, total: float, ctx: Context) -> str:
    receipt = await ctx.call(pay_back, number, total)
    return f"We have refunded ${total:.2f} for order {number}. Your receipt is {receipt}."


@node(writes="output")
def decline(number: str) -> str:
    return f"Sorry, order {number} cannot be refunded."


refund = flow(
    {
        order_number: look_up,
        look_up: branch(is_refundable, {True: refund_order, False: decline}),
        refund_order: then(END, on_error={Rejected: decline}),
        decline: END,
    }
)

graph = Graph(
    Assistant,
    Router(
        {
            "product": Route(product, "Whether a product is in stock"),
            "order": Route(order, "Where an order is"),
            "refund": Route(refund, "Money back for an order"),
        },
        model="fast",
        name="intent",
    ),
    description="Answers questions about products, orders and refunds.",
)
