import dataclasses
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pytest

from sluiceway.evals.fitting.fit import fit_router
from sluiceway.graph.learned.model import Model
from sluiceway.graph.learned.router import LearnedRouter
from sluiceway.graph.learned.terms import MAX_CHARACTERS, normalise, split_words
from sluiceway.redaction.placeholders import LENGTH
from sluiceway.store.errors import SluicewayError
from tests.evals.fitting.messages import support_rows
from tests.support.environment import files_holding


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    fit_router(support_rows(), folder := tmp_path_factory.mktemp("router"))
    return folder


@pytest.fixture(scope="module")
def router(folder):
    return LearnedRouter.load(folder)


def test_importing_is_cheap_and_deciding_needs_only_numpy(folder):
    program = f"""
import sys
from sluiceway.graph.learned.router import LearnedRouter
assert "numpy" not in sys.modules
assert LearnedRouter.load({str(folder)!r}).predict("invoice").route == ("billing",)
assert not {{"sklearn", "scipy", "onnxruntime"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_folder_holds_plain_numbers_and_no_training_text(folder):
    assert sorted(file.name for file in folder.iterdir()) == ["router.json", "weights.npz"]
    with np.load(folder / "weights.npz", allow_pickle=False) as arrays:
        assert {arrays[name].dtype.kind for name in arrays} == {"i", "f"}
    assert not files_holding(folder, "parcel")


def test_a_router_of_format_1_decides_as_it_did_when_it_was_saved():
    """Users keep such folders. If this fails, terms or scores have changed, and need a new format."""
    router = LearnedRouter.load(Path(__file__).with_name("format-1"))

    guesses = [router.predict(text) for text in ("Where's my PARCEL now?", "请帮我退款")]

    assert [(guess.route, guess.confidence) for guess in guesses] == [
        (("orders", "shipping"), pytest.approx(0.9967, abs=1e-4)),
        (("refunds",), pytest.approx(0.9762, abs=1e-4)),
    ]


def test_a_router_of_format_1_is_unsure_of_a_negation():
    model = Model.load(Path(__file__).with_name("format-1"))
    bolder = msgspec.structs.replace(model.settings, threshold=0.9)
    router = LearnedRouter(dataclasses.replace(model, settings=bolder))

    assert [router.predict(text).sure for text in ("请帮我退款", "别帮我退款")] == [True, False]


def newer_format(folder):
    (folder / "router.json").write_text(json.dumps({"format": 99}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "There is no router in"),
        (newer_format, "has format 99"),
        (lambda folder: (folder / "router.json").write_text("{"), "router.json is damaged"),
        (lambda folder: (folder / "weights.npz").write_bytes(b"PK"), "weights.npz is damaged"),
        (lambda folder: (folder / "weights.npz").unlink(), "Cannot read .*weights.npz"),
    ],
)
def test_a_damaged_folder_is_named(folder, tmp_path, damage, message):
    damage(copy := shutil.copytree(folder, tmp_path / "copy"))
    with pytest.raises(SluicewayError, match=message):
        LearnedRouter.load(copy)


@pytest.mark.parametrize("text", ["", " \n", "🙂", "'", "\ud800", "\x00", "Ελληνικά"])
def test_text_with_nothing_to_go_by_gets_an_unsure_guess(router, text):
    guess = router.predict(text)
    assert guess.route in router.routes
    assert guess.confidence < 0.5
    assert not guess.sure


def test_case_width_and_spacing_do_not_matter(router):
    assert router.predict("ＴＲＡＣＫ\xa0my  Parcel") == router.predict("track my parcel")
    assert router.predict("申请 退款") == router.predict("申请退款")
    assert split_words("查order 12号") == ["查", "order", "12", "号"]


def test_a_placeholders_id_does_not_matter(router):
    first, second = (router.predict(f"refund [CN_ID_{letter * LENGTH}]") for letter in "sz")
    assert first == second
    assert normalise(f"to[EMAIL_{'s' * LENGTH}]now") == "to EMAIL now"


@pytest.mark.parametrize("filler", ["z ", "\ufdfa", "字"])
def test_only_the_ends_of_a_long_text_are_read(filler):
    text = normalise(f"first {filler * 1_000_000} last")
    assert len(text) <= MAX_CHARACTERS
    assert text.startswith("first")
    assert text.endswith("last")


def test_threads_get_the_same_decisions(router):
    texts = [row.input for row in support_rows()] * 5
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(router.predict, texts)) == list(map(router.predict, texts))
