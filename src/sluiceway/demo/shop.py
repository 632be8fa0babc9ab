"""A fictional shop's own systems, which its agents use as tools."""

from typing import NamedTuple

RETURN_DAYS = 30
WARRANTY_DAYS = 365


class Order(NamedTuple):
    item: str
    total: float
    email: str
    age: int
    """Days since delivery. Below zero, it is still on its way."""


ORDERS = {
    "A1001": Order("kettle", 59.0, "ada.quill@example.com", 4),
    "A1002": Order("desk lamp", 32.5, "lin.xiaoyu@example.com", -2),
    "A1003": Order("headphones", 120.0, "tom.marsh@example.com", 12),
    "A1004": Order("rice cooker", 74.0, "wang.fang@example.com", 9),
    "A1005": Order("backpack", 45.0, "noor.hale@example.com", -5),
    "A1006": Order("blender", 88.0, "chen.jie@example.com", 95),
}
NO_SUCH_ORDER: dict[str, object] = {"error": "There is no order with this number."}


def find_order(number: str) -> dict[str, object]:
    """Get an order's item, its total in US dollars, and the address that updates go to."""
    order = ORDERS.get(number)
    return {"item": order.item, "total": order.total, "email": order.email} if order else NO_SUCH_ORDER


def track_parcel(number: str) -> dict[str, object]:
    """Ask the carrier when an order's parcel is due, or when it was delivered."""
    if not (order := ORDERS.get(number)):
        return NO_SUCH_ORDER
    return {"due_in_days": -order.age} if order.age < 0 else {"delivered_days_ago": order.age}


def check_return(number: str) -> dict[str, object]:
    """Check whether an order may still be returned for a refund or an exchange."""
    order = ORDERS.get(number)
    return {"returnable": order.age <= RETURN_DAYS} if order else NO_SUCH_ORDER


def check_warranty(number: str) -> dict[str, object]:
    """Check for how many more days an order's item is repaired free of charge."""
    order = ORDERS.get(number)
    return {"warranty_days_left": WARRANTY_DAYS - max(order.age, 0)} if order else NO_SUCH_ORDER


def pay_back(number: str, amount: float) -> str:
    """Refund an order, and return the receipt's number."""
    return f"R-{number}"
