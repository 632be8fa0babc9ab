"""A fitted router's parts, and the folder that holds them: JSON, plain arrays and ONNX, never pickle."""

import hashlib
import io
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import numpy as np

from sluiceway.graph.learned.encoder import Encoder, EncoderFiles
from sluiceway.graph.learned.scorers import (
    MeaningScorer,
    TermCounts,
    TermScorer,
    Vocabulary,
    best_and_evidence,
    confidence,
)
from sluiceway.graph.learned.terms import normalise
from sluiceway.store.errors import SluicewayError

# Raise this with any change to the terms, the scorers' arithmetic or the files.
FORMAT = 1
MANIFEST = "router.json"
WEIGHTS = "weights.npz"
ENCODER_MODEL = "encoder.onnx"
ENCODER_TOKENIZER = "encoder-tokenizer.json"

_Part = TypeVar("_Part", Vocabulary, TermScorer, MeaningScorer)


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

    def decide(self, text: str) -> tuple[tuple[str, ...], float]:
        """The best route in scope, and the chance that it is right."""
        settings, text = self.settings, normalise(text)
        weighed = self.vocabulary.weigh(TermCounts.of(text, settings.families))
        scores = self.terms.score(*weighed, settings.columns)
        if self.meaning and self.encoder and text:
            by_meaning = self.meaning.score(self.encoder.embed(text))
            scores = scores + settings.encoder_share * (by_meaning - scores)
        best, evidence = best_and_evidence(scores[None], len(settings.routes))
        chance = confidence(evidence, settings.slope, settings.intercept)[0] if text else 0
        return settings.routes[best[0]], float(chance)

    def save(self, folder: Path) -> None:
        """The encoder is copied in, so that the folder works on a machine with no network."""
        parts = [part for part in (self.vocabulary, self.terms, self.meaning) if part]
        arrays: dict[str, Any] = {f.name: getattr(part, f.name) for part in parts for f in fields(part)}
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
            vocabulary, terms = _part(Vocabulary, arrays), _part(TermScorer, arrays)
            if ENCODER_MODEL not in manifest.sha256:
                return cls(manifest.settings, vocabulary, terms)
            meaning = _part(MeaningScorer, arrays)
        for name in (ENCODER_MODEL, ENCODER_TOKENIZER):
            _read_checked(folder, name, manifest)
        encoder = Encoder(EncoderFiles(folder / ENCODER_MODEL, folder / ENCODER_TOKENIZER))
        return cls(manifest.settings, vocabulary, terms, meaning, encoder)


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
        if version != FORMAT:
            raise SluicewayError(
                f"The router in {folder} has format {version}, and this version of Sluiceway reads "
                f"format {FORMAT}. Use the version that fitted it, or fit it again."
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


def _part(kind: type[_Part], arrays: Any) -> _Part:
    return kind(**{field.name: arrays[field.name] for field in fields(kind)})


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
