"""Small made-up sets to fit routers on."""

import itertools

import pytest

from sluiceway.evals.labels.files import LabelRow
from sluiceway.graph.learned.encoder import find_encoder
from sluiceway.store.errors import SluicewayError
from tests.support.environment import missing

ENCODER = "Xenova/all-MiniLM-L6-v2"
TOPICS = {
    ("orders", "shipping"): ["track my parcel", "see where the parcel is", "查快递到哪了", "问快递几时到"],
    ("orders", "refunds"): ["get a refund", "have my money refunded", "申请退款", "退货退款"],
    ("billing",): ["download the invoice", "correct an invoice", "开发票", "改发票抬头"],
}
FRAMES = ["I want to {}", "Can I {} today?", "Please help me {}", "我想{}", "麻烦帮我{}，谢谢", "{}"]
OFF_TOPIC = ["tell me a joke", "who won the match", "is the moon far", "讲个笑话", "今天天气好吗"]


def rows(*labelled):
    return [
        LabelRow(line=line, input=text, expected=tuple(route.split()) if isinstance(route, str) else route)
        for line, (text, route) in enumerate(labelled, 1)
    ]


def support_rows(*more):
    made = [
        (frame.format(wish), route)
        for route, wishes in TOPICS.items()
        for frame, wish in itertools.product(FRAMES, wishes)
    ]
    return rows(*made, *more)


@pytest.fixture(scope="session")
def encoder_files():
    try:
        return find_encoder(ENCODER)
    except SluicewayError as error:
        missing(str(error))
