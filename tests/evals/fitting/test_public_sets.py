"""The router's promised figures, on rows of public sets that its fit did not see."""

from statistics import fmean

import pytest

from sluiceway.evals.fitting.fit import fit_router
from sluiceway.evals.labels.files import read_labels
from sluiceway.graph.learned.router import LearnedRouter
from tests.evals.fitting.messages import ENCODER
from tests.support.environment import shared_path

slow = [pytest.mark.on_request, pytest.mark.timeout(900)]


def public(name):
    return read_labels(shared_path("data", "routing", f"{name}.jsonl"))


def tried(folder, training, unseen, encoder=None):
    fit_router(training, folder, encoder=encoder, out_of_scope="oos")
    router = LearnedRouter.load(folder)
    return [(row.expected, router.predict(row.input)) for row in unseen]


def accuracy(results):
    return fmean(guess.route == expected for expected, guess in results)


def split(rows, part, parts):
    unseen = rows[part::parts]
    texts = {row.input for row in unseen}
    return [row for row in rows if row.input not in texts], unseen


def test_xsid_chinese(tmp_path):
    rows = public("xsid_zh_val")
    assert accuracy([pair for part in range(5) for pair in tried(tmp_path, *split(rows, part, 5))]) >= 0.89


@pytest.mark.parametrize(
    ("encoder", "least"), [pytest.param(None, 0.925, marks=slow), pytest.param(ENCODER, 0.955, marks=slow)]
)
def test_clinc150(tmp_path, encoder, least):
    results = tried(tmp_path, public("clinc150_train"), public("clinc150_val"), encoder)
    in_scope = [(expected, guess) for expected, guess in results if expected != ("oos",)]
    sure = [(expected, guess) for expected, guess in in_scope if guess.sure]
    assert accuracy(in_scope) >= least
    assert accuracy(sure) >= 0.99
    assert len(sure) / len(in_scope) >= (0.8 if encoder else 0.65)
    assert fmean(not guess.sure for expected, guess in results if expected == ("oos",)) >= 0.85


# A tenth of the set measures accuracy only to within a point or two, so these floors are loose.
@pytest.mark.parametrize(
    ("encoder", "least"), [pytest.param(None, 0.90, marks=slow), pytest.param(ENCODER, 0.93, marks=slow)]
)
def test_banking77(tmp_path, encoder, least):
    assert accuracy(tried(tmp_path, *split(public("banking77_train"), 0, 10), encoder)) >= least
