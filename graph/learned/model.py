"""A fitted router's parts, and the folder that holds them: JSON, plain arrays and ONNX, never pickle."""

import hashlib
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import numpy as np

from sluiceway.graph.learned.encoder import Encoder, EncoderFiles
from sluiceway.graph.learned.follow_ups import FollowUps, Network, TurnScorer
from sluiceway.graph.learned.scorers import (
    Floats,
    Integers,
    MeaningScorer,
    TermCounts,
    TermScorer,
    Vocabulary,
    best_and_evidence,
    confidence,
)
from sluiceway.graph.learned.terms import negations
from sluiceway.store.errors import SluicewayError

# Raise this with any change to the terms, the scorers' arithmetic or the files.
FORMAT = 2
DOUBT = 0.005
MANIFEST = "router.json"
WEIGHTS = "weights.npz"
ENCODER_MODEL = "encoder.onnx"
ENCODER_TOKENIZER = "encoder-tokenizer.json"
FOLLOW_UPS = "follow_ups"
FITTED_ON = "fitted_on"
NEGATIONS = "negations"

_Part = TypeVar("_Part", Vocabulary, TermScorer, MeaningScorer, Network)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    routes: tuple[tuple[str, ...], ...]
    columns: int
    families: tuple[str, ...]
    encoder_share: float
    """The encoder's part in each score; terms have the rest."""
    slope: float
    intercept: float
    threshold: float
    """The least confidence at which the router is sure."""
    follow_up_threshold: float = 1.0
    reply_weight: float = 0.0
    """How much a reply's scores say about its turn's topic. They can show that the route taken was wrong."""
    doubt: float = DOUBT
    """The chance that the route which a turn took was the wrong one."""


class _Versioned(msgspec.Struct):
    format: int


class _Manifest(_Versioned):
    settings: Settings
    sha256: dict[str, str]


@dataclass(frozen=True)
class Model:
    settings: Settings
    vocabulary: Vocabulary
    terms: TermScorer
    meaning: MeaningScorer | None = None
    encoder: Encoder | None = None
    follow_ups: FollowUps | None = None
    fitted_on: Integers | None = None
    """The digests of the examples. Format 1 has none."""
    negations: Integers | None = None
    """Those in the examples. Format 1 has no record of them, so there every negation is new."""

    def has_new_negation(self, text: str) -> bool:
        """Terms count for a route even where they are denied, unless the examples showed otherwise."""
        return any(self.negations is None or each not in self.negations for each in negations(text))

    def score(self, counts: TermCounts, text: str = "") -> Floats:
        """Each route's score for a message that opens a topic. The encoder has a say if `text` is given."""
        scores = self.terms.score(*self.vocabulary.weigh(counts), self.settings.columns)
        if self.meaning and self.encoder and text:
            by_meaning = self.meaning.score(self.encoder.embed(text))
            scores = scores + self.settings.encoder_share * (by_meaning - scores)
        return scores

    def choose(self, scores: Floats) -> tuple[int, float]:
        """The place of the best route in scope, and the chance that it is right."""
        settings = self.settings
        best, evidence = best_and_evidence(scores[None], len(settings.routes))
        return int(best[0]), float(confidence(evidence, settings.slope, settings.intercept)[0])

    def places_in(self, steps: Sequence[str]) -> list[int]:
        """The places of the routes that these steps are made of. `refunds > invoice` may be two."""
        found = _spans(tuple(steps), self._longest) & self._indivisible.keys()
        if found := found.difference(*(_spans(each, len(each) - 1) for each in found)):
            return sorted(self._indivisible[each] for each in found)
        # Labels may name more levels than the graph has.
        return [place for route, place in self._indivisible.items() if route[0] in steps]

    def includes(self, place: int, other: int) -> bool:
        routes = self.settings.routes
        return routes[other] in _spans(routes[place], len(routes[other]))

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.settings.routes))

    @cached_property
    def _indivisible(self) -> dict[tuple[str, ...], int]:
        known = set(self.settings.routes)
        return {
            route: place
            for place, route in enumerate(self.settings.routes)
            if set(route).difference(*(_spans(route, len(route) - 1) & known))
        }

    def save(self, folder: Path) -> None:
        """The encoder is copied in, so that the folder works on a machine with no network."""
        arrays = _arrays(self.vocabulary) | _arrays(self.terms) | _arrays(self.meaning)
        arrays |= _arrays(self.follow_ups, FOLLOW_UPS) | _arrays(self.fitted_on, FITTED_ON)
        arrays |= _arrays(self.negations, NEGATIONS)
        weights = io.BytesIO()
        np.savez(weights, **arrays)
        files = {WEIGHTS: weights.getvalue()}
        try:
            if self.encoder:
                files[ENCODER_MODEL] = self.encoder.files.model.read_bytes()
                files[ENCODER_TOKENIZER] = self.encoder.files.tokenizer.read_bytes()
            manifest = _Manifest(FORMAT, self.settings, {name: _digest(data) for name, data in files.items()})
            _write(folder, files | {MANIFEST: msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"})
        except OSError as error:
            raise SluicewayError(f"Cannot save the router in {folder}: {error.strerror}.") from error

    @classmethod
    def load(cls, folder: Path) -> Self:
        manifest = _read_manifest(folder)
        with np.load(io.BytesIO(_read_checked(folder, WEIGHTS, manifest)), allow_pickle=False) as arrays:
            model = cls(
                manifest.settings,
                _part(Vocabulary, arrays),
                _part(TermScorer, arrays),
                follow_ups=_follow_ups(arrays),
                fitted_on=arrays.get(FITTED_ON),
                negations=arrays.get(NEGATIONS),
            )
            if ENCODER_MODEL not in manifest.sha256:
                return model
            meaning = _part(MeaningScorer, arrays)
        for name in (ENCODER_MODEL, ENCODER_TOKENIZER):
            _read_checked(folder, name, manifest)
        encoder = Encoder(EncoderFiles(folder / ENCODER_MODEL, folder / ENCODER_TOKENIZER))
        return replace(model, meaning=meaning, encoder=encoder)


def _write(folder: Path, files: dict[str, bytes]) -> None:
    """Everything is written before anything is replaced, so a full disk leaves the former router whole."""
    folder.mkdir(parents=True, exist_ok=True)
    drafts = {name: folder / f".{name}.{os.getpid()}" for name in files}
    try:
        for name, draft in drafts.items():
            draft.write_bytes(files[name])
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _read_manifest(folder: Path) -> _Manifest:
    try:
        source = (folder / MANIFEST).read_bytes()
        version = msgspec.json.decode(source, type=_Versioned).format
        if not 1 <= version <= FORMAT:
            raise SluicewayError(
                f"The router in {folder} has format {version}, and this version of Sluiceway reads "
                f"formats up to {FORMAT}. Use the version that fitted it, or fit it again."
            )
        return msgspec.json.decode(source, type=_Manifest)
    except OSError as error:
        raise SluicewayError(
            f"There is no router in {folder} ({MANIFEST}: {error.strerror}). "
            "Make one with `sluiceway router fit`."
        ) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SluicewayError(f"{folder / MANIFEST} is damaged: {error}. Fit the router again.") from error


def _read_checked(folder: Path, name: str, manifest: _Manifest) -> bytes:
    try:
        data = (folder / name).read_bytes()
    except OSError as error:
        raise SluicewayError(f"Cannot read {folder / name}: {error.strerror}.") from error
    if _digest(data) != manifest.sha256.get(name):
        raise SluicewayError(f"{folder / name} is damaged or belongs to another fit. Fit the router again.")
    return data


def _arrays(part: Any, name: str = "") -> dict[str, Any]:
    """The arrays in a part, by their dotted paths."""
    if not is_dataclass(part):
        return {} if part is None else {name: part}
    inside = (_arrays(getattr(part, each.name), f"{name}.{each.name}".lstrip(".")) for each in fields(part))
    return {path: array for arrays in inside for path, array in arrays.items()}


def _part(kind: type[_Part], arrays: Any, prefix: str = "") -> _Part:
    return kind(**{field.name: arrays[prefix + field.name] for field in fields(kind)})


def _follow_ups(arrays: Any) -> FollowUps | None:
    scorers = [
        TurnScorer(_part(Vocabulary, arrays, f"{at}.vocabulary."), _part(TermScorer, arrays, f"{at}.terms."))
        for at in (f"{FOLLOW_UPS}.message", f"{FOLLOW_UPS}.reply")
        if f"{at}.terms.values" in arrays
    ]
    return FollowUps(_part(Network, arrays, f"{FOLLOW_UPS}.network."), *scorers) if scorers else None


def _spans(steps: tuple[str, ...], longest: int) -> set[tuple[str, ...]]:
    return {steps[start : start + size] for size in range(1, longest + 1) for start in range(len(steps))}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
