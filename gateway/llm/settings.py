"""A model's entry in the config."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from sluiceway.gateway.upstreams.settings import LITELLM_KEYS, about
from sluiceway.metering.prices import Price
from sluiceway.policy.decisions import matches
from sluiceway.policy.model import Section

GRAPH_PREFIX = "graph/"
OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
COUNTS = {*OUTPUT_LIMITS, "n_predict", "n", "best_of"}
NO_DEFAULTS = {"model", "stream", "messages", "input", "prompt", "system", "instructions", "tools", "user"}


class ModelSettings(Section, frozen=True, kw_only=True):
    """A name that callers may ask for. In the name, `*` stands for any text.

    An exact name is matched first, and then the longest pattern.
    """

    key_hints: ClassVar = LITELLM_KEYS | dict.fromkeys(
        ("temperature", "top_p", "seed", "thinking", "reasoning_effort", *OUTPUT_LIMITS),
        "Put request fields under `defaults`.",
    )

    upstream: Annotated[
        str | tuple[str, ...] | dict[str, float],
        about(
            "A name in `upstreams`, a list of names that share the load, or names with weights."
            " One of weight 0 is used only when the others fail."
        ),
    ]
    model: Annotated[
        str | None,
        about("The upstream's name for the model, or Azure's deployment. Default: the requested name."),
    ] = None
    model_at: Annotated[dict[str, str], about("By upstream, a name that differs from `model`.")] = {}
    price: Annotated[Price | None, about("The model's prices. Default: those that genai-prices lists.")] = (
        None
    )
    base_model: Annotated[
        str | None,
        about("The public model behind a deployment or a private name, whose prices and limits apply."),
    ] = None
    max_output: Annotated[
        int | None,
        about(
            "The highest output limit that a budget adds, or that a translated call asks for."
            " Default: the model's maximum, or else 16384."
        ),
    ] = None
    context_window: Annotated[
        int | None,
        about("The input tokens held for what cannot be counted. Default: the model's, or else 1048576."),
    ] = None
    image_tokens: Annotated[
        int | None, about("The input tokens held for each image. Default: the most that the model bills.")
    ] = None
    timeout: Annotated[
        float | None, about("Seconds to wait for this model. Default: the upstream's `timeout`.")
    ] = None
    fallbacks: Annotated[tuple[str, ...], about("Other names in `models`, tried in order.")] = ()
    context_fallbacks: Annotated[
        tuple[str, ...], about("Other names in `models`, tried in order when a prompt is too long.")
    ] = ()
    defaults: Annotated[
        dict[str, Any], about("Request fields, such as `temperature`, for the calls that leave them out.")
    ] = {}

    @property
    def weights(self) -> dict[str, float]:
        given = (self.upstream,) if isinstance(self.upstream, str) else self.upstream
        return given if isinstance(given, dict) else dict.fromkeys(given, 1)

    def __post_init__(self) -> None:
        weights = self.weights.values()
        if not (any(weights) and all(0 <= each < math.inf for each in weights)):
            raise ValueError("`upstream` needs a name, no weight below 0, and one weight above 0.")
        if stray := self.model_at.keys() - self.weights.keys():
            raise ValueError(f"`model_at` names `{min(stray)}`, which is not in this model's `upstream`.")
        if fixed := NO_DEFAULTS & self.defaults.keys():
            raise ValueError(f"`defaults` cannot set `{min(fixed)}`, which only the caller gives.")
        if foreign := min(LITELLM_KEYS.keys() & self.defaults.keys(), default=None):
            raise ValueError(f"`defaults` would send `{foreign}` in each request. {LITELLM_KEYS[foreign]}")
        for name in COUNTS & self.defaults.keys():
            if type(self.defaults[name]) is not int or self.defaults[name] < 1:
                raise ValueError(f"`defaults.{name}` must be a whole number above 0.")
        for name in ("max_output", "context_window"):
            if getattr(self, name) == 0:
                raise ValueError(f"`{name}` must be at least 1 token.")
        if self.timeout == 0:
            raise ValueError("`timeout` must be above 0 seconds.")


def model_named(models: Mapping[str, ModelSettings], name: str) -> ModelSettings | None:
    """The entry of that name, or else the most specific pattern that matches it."""
    if name in models:
        return models[name]
    patterns = [pattern for pattern in models if matches((pattern,), name)]
    return models[max(patterns, key=len)] if patterns else None


def fallbacks_in(models: Mapping[str, ModelSettings]) -> dict[str, tuple[str, ...]]:
    return {name: (*each.fallbacks, *each.context_fallbacks) for name, each in models.items()}
