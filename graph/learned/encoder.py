"""A sentence encoder in ONNX form, from a folder or from Hugging Face."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sluiceway.store.errors import SluicewayError

# In order of preference: a quantised model is several times faster and routes as well.
MODEL_FILES = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")
TOKENIZER_FILE = "tokenizer.json"
MAX_TOKENS = 64


@dataclass(frozen=True)
class EncoderFiles:
    model: Path
    tokenizer: Path


def find_encoder(name: str) -> EncoderFiles:
    """The files of the encoder in the folder `name`, or else of the Hugging Face model of that name."""
    _need_libraries()
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return _download(name)
    model = next((folder / file for file in MODEL_FILES if (folder / file).is_file()), None)
    if model is None or not (folder / TOKENIZER_FILE).is_file():
        raise SluicewayError(f"The encoder folder {name} must hold model.onnx and {TOKENIZER_FILE}.")
    return EncoderFiles(model, folder / TOKENIZER_FILE)


def _download(name: str) -> EncoderFiles:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        tokenizer = Path(hf_hub_download(name, TOKENIZER_FILE))
        for file in MODEL_FILES:
            try:
                return EncoderFiles(Path(hf_hub_download(name, file)), tokenizer)
            except EntryNotFoundError:
                continue
    except Exception as error:
        raise SluicewayError(
            f"The encoder {name} is not a folder, and cannot be fetched from Hugging Face: {_cause(error)}"
        ) from error
    raise SluicewayError(f"{name} has no ONNX model that can be fetched. Try Xenova/all-MiniLM-L6-v2.")


class Encoder:
    """Safe to share between threads."""

    def __init__(self, files: EncoderFiles) -> None:
        _need_libraries()
        import onnxruntime
        from tokenizers import Tokenizer, Truncation

        self.files = files
        self._truncation = Truncation(MAX_TOKENS)
        options = onnxruntime.SessionOptions()
        # One sentence is too little work to share out, and idle workers would spin beside the server.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        try:
            self._tokenizer = Tokenizer.from_file(str(files.tokenizer)).compile()
            # From its bytes, since a router keeps only this file: weights beside it must fail in the fit.
            model = files.model.read_bytes()
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
            self._inputs = [node.name for node in self._session.get_inputs()]
            self._outputs = [self._session.get_outputs()[0].name]
            self.width = len(self.embed("hello"))
        except Exception as error:  # Neither library has a base class for its errors.
            raise SluicewayError(f"Cannot run the encoder {files.model}: {_cause(error)}") from error

    def embed(self, text: str) -> NDArray[np.float32]:
        """A unit vector. Texts go one at a time, as a quantised model's result depends on its batch."""
        ids = np.array(
            [self._tokenizer.encode(text, padding=None, truncation=self._truncation).ids], np.int64
        )
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        output = self._session.run(self._outputs, {name: feed[name] for name in self._inputs})[0][0]
        vector = output.mean(axis=0) if output.ndim == 2 else output
        return np.asarray(vector / max(np.linalg.norm(vector), 1e-9), np.float32)


def _need_libraries() -> None:
    if not all(importlib.util.find_spec(name) for name in ("onnxruntime", "tokenizers", "huggingface_hub")):
        raise SluicewayError("A sentence encoder needs more libraries. Install the `encoder` extra.")


def _cause(error: Exception) -> str:
    return " ".join(str(error).split()).partition(". ")[0][:200]
