"""Stands in for a shop's own systems. It knows nothing of Sluiceway."""

ORDERS = {
    "A1001": {"customer": "Ada Quill", "total": 59.0, "refundable": True},
    "A1002": {"customer": "林小雨", "total": 12.5, "refundable": False},
}
PARCELS = {"A1001": "delivered on Monday", "A1002": "in transit, due on Friday"}
LIVE_STOCK = {"kettle": 7}
COUNTED_STOCK = {"kettle": 9, "lamp": 3}


def live_stock(product: str) -> int:
    if product not in LIVE_STOCK:
        raise ConnectionError("The warehouse that holds it does not answer.")
    return LIVE_STOCK[product]


def counted_stock(product: str) -> tuple[int, str]:
    return COUNTED_STOCK.get(product, 0), "last night"


def find_order(number: str) -> dict[str, object]:
    return ORDERS.get(number, {"customer": "", "total": 0, "refundable": False})


def track_parcel(number: str) -> str:
    return PARCELS.get(number, "there is no such order")


def pay_back(number: str, amount: float) -> str:
    return f"R-{number}"
