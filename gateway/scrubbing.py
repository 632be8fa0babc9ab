"""Keeping an upstream's credentials out of what it sends back."""

import re
from urllib.parse import parse_qsl, urlsplit

from sluiceway.gateway.destinations import Destination

REDACTED = b"[redacted]"
SHORTEST_SECRET = 16
"""Anything shorter may be an ordinary word, or a version."""
SHORTEST_KEY = 8


class Scrubber:
    def __init__(self, to: Destination, tenant: str) -> None:
        self._upstream = to.upstream
        self._key = to.api_key(tenant).encode()

    def reply(self, data: bytes) -> bytes:
        return data.replace(self._key, REDACTED) if len(self._key) >= SHORTEST_SECRET else data

    def error(self, data: bytes) -> bytes:
        """Servers quote a rejected credential, whole or starred out, wherever it was sent."""
        values = [word for value in self._upstream.headers.values() for word in value.split()]
        query = parse_qsl(urlsplit(self._upstream.base_url).query)
        values += [value for name, value in query if name != "api-version"]
        secrets = [each.encode() for each in values if len(each) >= SHORTEST_SECRET]
        if len(self._key) >= SHORTEST_KEY:
            secrets.append(self._key)
        for secret in sorted(secrets, key=len, reverse=True):
            starred = re.escape(secret[:3]) + rb"[\w-]{0,16}\*{3,400}[\w-]{0,8}"
            data = re.sub(starred, REDACTED, data.replace(secret, REDACTED))
        return data
