"""An upstream's entry in the config."""

from typing import Annotated, ClassVar
from urllib.parse import urlsplit

from msgspec import Meta

from sluiceway.metering.providers import ApiName
from sluiceway.policy.model import Section

OPENAI_URL = "https://api.openai.com/v1"
LITELLM_KEYS = {
    "api_base": "Use the upstream's `base_url`.",
    "api_key": "Set it on the upstream.",
    "api_version": "Set it on the upstream.",
    "custom_llm_provider": "Use the upstream's `provider`.",
    "extra_headers": "Use the upstream's `headers`.",
    "context_window_fallbacks": "Use the model's `context_fallbacks`.",
    **dict.fromkeys(("num_retries", "max_retries"), "Use the upstream's `retries`."),
    **dict.fromkeys(("stream_timeout", "request_timeout"), "Use the model's or the upstream's `timeout`."),
    **dict.fromkeys(
        ("weight", "rpm", "tpm"), "Give the model weights, as in `upstream: {east: 3, west: 1}`."
    ),
    **dict.fromkeys(
        ("input_cost_per_token", "output_cost_per_token"), "Use the model's `price`, per million tokens."
    ),
    **dict.fromkeys(("drop_params", "allowed_fails", "cooldown_time"), "Leave it out."),
}
"""What takes the place of each. The nearest spelling is often another key: `api_key` for `api_base`."""


def about(text: str) -> Meta:
    """The description that editors show, through the JSON Schema."""
    return Meta(description=text)


def check_url(key: str, url: str, example: str) -> None:
    if "${" in url:  # a variable that this command does not need
        return
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"`{key}` must start with http:// or https://, as in {example}.")
    if parts.port == 0:  # reading it refuses what is no port at all
        raise ValueError(f"`{key}` cannot use port 0.")


def check_credentials(*values: str | None) -> None:
    if not all(each.isascii() and each.isprintable() for each in values if each):
        raise ValueError("a key or a header holds a line break, or a character that is not ASCII.")


class UpstreamSettings(Section, frozen=True, kw_only=True):
    """A server that speaks OpenAI's or Anthropic's API."""

    key_hints: ClassVar = LITELLM_KEYS

    base_url: Annotated[
        str, about(f"The API's address, such as {OPENAI_URL}. `HTTPS_PROXY` and `NO_PROXY` apply.")
    ]
    api: Annotated[
        tuple[ApiName, ...],
        about(
            "The APIs that it speaks. A call in another is translated to the first that can carry it."
            " Default: the provider's. An unknown server gets each call in the caller's API."
        ),
    ] = ()
    api_key: Annotated[
        str | None,
        about("The provider's key. It is sent as a bearer token, or in `x-api-key` for Messages."),
    ] = None
    api_key_header: Annotated[
        str | None,
        about("Another header for the key. `authorization` sends a bearer token for Messages too."),
    ] = None
    api_version: Annotated[
        str | None,
        about(
            "Selects Azure's `/openai/deployments/MODEL/...?api-version=...` and `api-key` header."
            " `v1` selects `/openai/v1`, where Responses also go if the version is older than 2025-03-01."
        ),
    ] = None
    headers: Annotated[dict[str, str], about("Headers to send with every call.")] = {}
    provider: Annotated[
        str | None,
        about(
            "Whose prices and quirks apply: `ollama`, `vllm`, `dashscope` or a provider in genai-prices."
            " Default: by URL."
        ),
    ] = None
    timeout: Annotated[
        float, about("Seconds to wait for a reply, or for more of one. Keep-alives do not count.")
    ] = 600
    retries: Annotated[int, about("How often a failed call is retried.")] = 2
    stream_usage: Annotated[
        bool, about("Set to false if the server rejects `stream_options`. Streams' usage is then estimated.")
    ] = True
    tenant: Annotated[str | None, about("Only this tenant may use the upstream.")] = None
    tenant_keys: Annotated[
        dict[str, str], about("API keys by tenant. A tenant's own key is used in place of `api_key`.")
    ] = {}

    def __post_init__(self) -> None:
        check_url("base_url", self.base_url, OPENAI_URL)
        if urlsplit(self.base_url).username:
            raise ValueError("`base_url` cannot hold a credential. Use `api_key` or `headers`.")
        check_credentials(self.api_key, *self.tenant_keys.values(), *self.headers.values())
        if self.timeout <= 0:
            raise ValueError("`timeout` must be above 0 seconds.")

    def __repr__(self) -> str:
        return f"UpstreamSettings({self.base_url.partition('?')[0]!r})"
