"""The router's promised figures, on rows of public sets that its fit did not see."""

from itertools import groupby
from statistics import fmean

import msgspec
import pytest

from sluiceway.evals.fitting.fit import fit_router
from sluiceway.evals.labels.files import conversations, read_labels
from sluiceway.graph.learned.router import EarlierTurn, LearnedRouter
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


def served(folder, training, unseen):
    """Unsure turns take the right route, as if a model had decided them."""
    fit_router([row for thread in training for row in thread], folder)
    router, results = LearnedRouter.load(folder), []
    for thread in unseen:
        earlier = []
        for row in thread:
            results.append((row.expected, guess := router.predict(row.input, earlier)))
            earlier.append(EarlierTurn(row.input, row.reply, guess.route if guess.sure else row.expected))
    return results


def right_with_no_model(folder, unseen):
    """The router that was fitted there follows its own guesses, sure or not."""
    router, results = LearnedRouter.load(folder), []
    for thread in unseen:
        conversation = router.conversation()
        for row in thread:
            results.append((row.expected, conversation.predict(row.input)))
            conversation.answered(row.reply)
    return accuracy(results)


def assert_sure(results, least):
    sure = [(expected, guess) for expected, guess in results if guess.sure]
    assert len(sure) / len(results) >= least
    assert accuracy(sure) >= 0.99


@pytest.mark.slow
def test_crosswoz_conversations(tmp_path):
    threads = conversations(public("crosswoz_zh_turns_val"))
    assert_sure(served(tmp_path, threads[:300], threads[300:]), 0.85)
    assert right_with_no_model(tmp_path, threads[300:]) >= 0.98


@pytest.mark.slow
def test_crosswoz_conversations_with_a_router_of_single_messages(tmp_path):
    threads = conversations(public("crosswoz_zh_turns_val"))
    requests = [
        [msgspec.structs.replace(next(topic), thread=None)]
        for thread in threads[:300]
        for _, topic in groupby(thread, lambda row: row.expected)
    ]
    assert_sure(served(tmp_path, requests, threads[300:]), 0.4)


@pytest.mark.on_request
@pytest.mark.timeout(900)
def test_schema_guided_conversations(tmp_path):
    training, unseen = (conversations(public(f"sgd_turns_{part}")) for part in ("train", "val"))
    assert_sure(served(tmp_path, training, unseen), 0.75)
    assert right_with_no_model(tmp_path, unseen) >= 0.955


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
