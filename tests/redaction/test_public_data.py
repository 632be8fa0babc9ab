"""The figures that README.md and benchmarks/README.md give."""

import pytest

from benchmarks import pii_scores
from sluiceway.redaction.detector import Detector
from sluiceway.redaction.files import spans_in
from sluiceway.redaction.settings import PiiSettings
from tests.support.environment import shared_path

DEFAULT = Detector(PiiSettings())


def find(text):
    return spans_in(text, DEFAULT)


def rows(folder, name):
    return pii_scores.read_rows(shared_path("data", folder, f"{name}.jsonl"))


def test_english_identifiers_and_addresses():
    score = pii_scores.score(rows("pii", "presidio_synth_v2"), find)
    for kind in ("EMAIL_ADDRESS", "CREDIT_CARD", "IBAN_CODE", "US_SSN", "IP_ADDRESS"):
        assert score.share(kind) == 1, kind
    assert score.share("PHONE_NUMBER") == 1
    assert score.share("STREET_ADDRESS") >= 0.84
    assert score.over_masking <= 0.01


def test_chinese_phones_and_addresses():
    score = pii_scores.score(rows("pii", "crosswoz_zh_address_phone_val"), find)
    assert score.share("PHONE_NUMBER") == 1
    assert score.share("ADDRESS") >= 0.965


def test_every_generated_chinese_identifier_is_hidden():
    score = pii_scores.score(pii_scores.generated_chinese(3000, seed=7), find)
    assert score.hidden == score.total == {"id": 1000, "mobile": 1000, "card": 1000}


@pytest.mark.parametrize(
    ("name", "kind", "least"),
    [("presidio_synth_v2", "PERSON", 0.9), ("wnut17_en_val", "person", 0.64), ("uner_zh_val", "PER", 0.715)],
)
def test_names_in_rows_not_trained_on(name, kind, least):
    score = pii_scores.score(pii_scores.not_trained_on(rows("pii", name)), find)
    assert score.share(kind) >= least and score.over_masking <= 0.01


def test_support_requests_are_left_alone():
    assert pii_scores.altered(rows("routing", "banking77_train")[1::2], find) <= 0.002


@pytest.mark.parametrize("name", ["clinc150_val", "xsid_zh_val"])
def test_the_rules_leave_everyday_requests_alone(name):
    """The name models do not, as these sets ask for singers and send texts to friends."""
    rules = Detector(PiiSettings(), names=False)
    assert pii_scores.altered(rows("routing", name), lambda text: spans_in(text, rules)) <= 0.01
