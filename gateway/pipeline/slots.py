"""The places in a request that hold the user's data, which masking reads and writes."""

import msgspec

from sluiceway.store.records.base import Json


class Slot(msgspec.Struct, frozen=True):
    holder: Json
    key: str | int
    keyed: bool = False
    """The key may say what the value is (`customer_phone`), so the detector sees both."""
    signed_query: str = ""
    """The end of a URL, which the provider needs exactly in order to fetch it."""

    def get(self) -> Json:
        value = self.holder[self.key]
        if self.signed_query:
            return value.removesuffix(self.signed_query)
        return {self.key: value} if self.keyed else value

    def set(self, value: Json) -> None:
        if self.signed_query:
            self.holder[self.key] = value + self.signed_query
            return
        if not self.keyed:
            is_masked_name = self.key == "name" and isinstance(value, str) and value != self.holder["name"]
            # OpenAI rejects a name that holds a placeholder's brackets.
            self.holder[self.key] = value.replace("[", "").replace("]", "") if is_masked_name else value
            return
        if self.key not in value:  # the key itself was masked
            del self.holder[self.key]
        self.holder.update(value)
