"""Per-tenant keys: sealing values to their tenant and row, and keyed digests.

A sealed value is: its format (1 byte), the key's id (4), a salt (16), and AES-GCM's ciphertext and tag.
A tenant's key is stored sealed by the master secret, and an end user's sealed by the tenant's.
"""

import asyncio
import copy
import functools
import hashlib
import hmac
import os
import re
import secrets
from collections.abc import Iterable
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sluiceway.store.database import Database, Tx
from sluiceway.store.errors import Refusal, SluicewayError, newer

GATEWAY = ""
"""The owner of keys that are no tenant's: those of the audit chain, run tokens and logs."""

SECRET_VARIABLE = "SLUICEWAY_SECRET"
FORMAT = 1
KEY_ID_BYTES = 4
SALT_BYTES = 16
NONCE = bytes(12)
LARGEST_VALUE = 2**31 - 1 - 16
"""What `cryptography` encrypts and decrypts in one call, less the tag."""

_SECRET_FORMAT = re.compile(r"sws([0-9]{1,3})_")
"""How a secret that the gateway made begins. The whole text is the secret, so it can move to the variable."""
_RANDOM_SECRET = re.compile(r"sws1_[0-9a-f]{64}")


DESTROYED = bytes(1 + KEY_ID_BYTES + SALT_BYTES + 32 + 16)
"""As long as a wrapped key, so that SQLite writes it over the key's own bytes."""


class BrokenSeal(SluicewayError):
    """A sealed value was altered, or belongs to another tenant, row or key."""


class NewerSeal(BrokenSeal):
    """Also a broken one, for whoever opens a value that a caller sent."""


class Erased(Refusal):
    """The key of an end user has been destroyed."""

    def __init__(self) -> None:
        super().__init__(404, "not_found", "This end user has been erased.")


class TenantKeys:
    def __init__(self, tenant: str, key: bytes) -> None:
        self.tenant = tenant
        self._key = key
        self._header = bytes([FORMAT]) + self.derive("key id")[:KEY_ID_BYTES]
        self._user: TenantKeys | None = None
        self.message_key = self.derive("message digest")

    def __repr__(self) -> str:
        return f"TenantKeys({self.tenant!r})"

    def derive(self, purpose: str) -> bytes:
        """An independent 32-byte key for one purpose."""
        return hashlib.blake2b(purpose.encode(), key=self._key, digest_size=32, person=b"derive").digest()

    def digest(self, purpose: str, value: str | bytes) -> str:
        """A hash that only this tenant's key can recompute, so that guessing the value confirms nothing."""
        hashed = self._hasher(purpose)
        hashed.update(value.encode() if isinstance(value, str) else value)
        return hashed.hexdigest()

    def digests(self, purpose: str, values: Iterable[str]) -> list[str]:
        """The `digest` of each value, in little more than half the time."""
        begin, found = self._hasher(purpose).copy, []
        for value in values:
            hashed = begin()
            hashed.update(value.encode())
            found.append(hashed.hexdigest())
        return found

    def _hasher(self, purpose: str) -> hashlib.blake2b:
        return hashlib.blake2b(purpose.encode() + b"\0", key=self._key, digest_size=16, person=b"digest")

    def for_user(self, tx: Tx, user_id: str | None) -> "TenantKeys":
        """Keys that seal with an end user's own key, and also open what the tenant's sealed.

        Digests stay the tenant's. The key is read each time, so an erasure reaches every process at once.
        """
        find = "SELECT wrapped FROM user_keys WHERE tenant = ? AND user_id = ?"
        row = tx.one(find, self.tenant, user_id) if user_id else None
        return self.with_user_key(user_id or "", row[0] if row else None)

    def with_user_key(self, user_id: str, wrapped: bytes | None) -> "TenantKeys":
        if wrapped == DESTROYED:
            raise Erased
        if not (wrapped or self._user):
            return self
        keys = copy.copy(self)
        keys._user = TenantKeys(self.tenant, self.unseal(wrapped, "user_keys", user_id)) if wrapped else None
        return keys

    def make_user_key(self, tx: Tx, user_id: str) -> None:
        wrapped = self.seal(os.urandom(32), "user_keys", user_id)
        add = "INSERT INTO user_keys (tenant, user_id, wrapped) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        tx.run(add, self.tenant, user_id, wrapped)

    def destroy_user_key(self, tx: Tx, user_id: str) -> None:
        sql = (
            "INSERT INTO user_keys (tenant, user_id, wrapped) VALUES (?, ?, ?)"
            " ON CONFLICT (tenant, user_id) DO UPDATE SET wrapped = excluded.wrapped"
        )
        tx.run(sql, self.tenant, user_id, DESTROYED)

    def seal(self, plain: bytes, *row: str | int) -> bytes:
        """Encrypt a value. It opens only for this tenant and the same `row` (a table's name and key)."""
        if self._user:
            return self._user.seal(plain, *row)
        if len(plain) > LARGEST_VALUE:
            raise SluicewayError(f"A value of {len(plain):,} bytes is too large to store.")
        salt = os.urandom(SALT_BYTES)
        return self._header + salt + self._cipher(salt).encrypt(NONCE, plain, self._binding(row))

    def unseal(self, sealed: bytes, *row: str | int) -> bytes:
        if sealed and sealed[0] > FORMAT:
            raise NewerSeal(newer("A sealed value", sealed[0]))
        if self._user and sealed.startswith(self._user._header):
            return self._user.unseal(sealed, *row)
        if not sealed.startswith(self._header):
            raise BrokenSeal("A stored value was sealed with another key.")
        start, end = len(self._header), len(self._header) + SALT_BYTES
        try:
            return self._cipher(sealed[start:end]).decrypt(NONCE, sealed[end:], self._binding(row))
        except InvalidTag:
            raise BrokenSeal("A stored value was altered, or moved from another row.") from None

    def _cipher(self, salt: bytes) -> AESGCM:
        # A key for each value, so that no number of writes can repeat a nonce under one key.
        return AESGCM(hashlib.blake2b(salt, key=self._key, digest_size=32, person=b"seal").digest())

    def _binding(self, row: tuple[str | int, ...]) -> bytes:
        return self._header + msgspec.json.encode((self.tenant, *row))


class KeysByUser(dict[str, TenantKeys | None]):
    """`for_user` for the rows of many end users, within one transaction. An erased one has None."""

    def __init__(self, tx: Tx, keys: TenantKeys) -> None:
        self._tx = tx
        self._keys = keys

    def __missing__(self, user_id: str) -> TenantKeys | None:
        try:
            return self.setdefault(user_id, self._keys.for_user(self._tx, user_id))
        except Erased:
            return self.setdefault(user_id, None)


class Keyring:
    """Hands out tenants' keys, making each at first use. The master secret only wraps them."""

    def __init__(self, db: Database, folder: Path, installation: str) -> None:
        self._db = db
        self._file = folder / "secret"
        self._next_file = folder / "secret.next"
        self.installation = installation
        self._keys: dict[str, TenantKeys] = {}

    async def of(self, tenant: str, user_id: str | None = None) -> TenantKeys:
        """With an end user, see `TenantKeys.for_user`."""
        if tenant not in self._keys:
            key = await self._db.write(lambda tx: self._load_or_make(tx, tenant))
            self._keys.setdefault(tenant, TenantKeys(tenant, key))
        keys = self._keys[tenant]
        return await self._db.read(lambda tx: keys.for_user(tx, user_id)) if user_id else keys

    async def unlock(self, tenant: str = GATEWAY) -> TenantKeys | None:
        """Load a key, if there is one yet, and write nothing. Raises for a wrong secret."""
        sql = "SELECT wrapped FROM tenant_keys WHERE tenant = ?"
        own, row = await self._db.read(lambda tx: (tx.one(sql, GATEWAY), tx.one(sql, tenant)))
        if own and row:
            master = _wrapper(self._secret_of(own[0]), self.installation)
            self._keys[tenant] = TenantKeys(tenant, master.unseal(row[0], tenant))
        return self._keys.get(tenant)

    async def rotate(self, new_secret: str | None = None) -> int:
        """Rewrap every key under `new_secret`, or else under a new secret file. Returns how many."""
        secret = new_secret or _new_secret()
        new = await asyncio.to_thread(_wrapper, secret, self.installation)

        def rewrap(tx: Tx) -> int:
            old = self._master(tx)
            if new_secret is None:
                _write_private(self._next_file, secret)  # on disk before any key depends on it
            rows = tx.all("SELECT tenant, wrapped FROM tenant_keys")
            rewrapped = [(new.seal(old.unseal(wrapped, tenant), tenant), tenant) for tenant, wrapped in rows]
            tx.many("UPDATE tenant_keys SET wrapped = ? WHERE tenant = ?", rewrapped)
            return len(rows)

        count = await self._db.write(rewrap)
        await self._db.scrub("tenant_keys")  # the old wrapping must not outlive the old secret
        if new_secret is None:
            self._next_file.replace(self._file)
        else:
            self._file.unlink(missing_ok=True)
        return count

    def _load_or_make(self, tx: Tx, tenant: str) -> bytes:
        master = self._master(tx)
        if row := tx.one("SELECT wrapped FROM tenant_keys WHERE tenant = ?", tenant):
            return master.unseal(row[0], tenant)
        return _make_key(tx, master, tenant)

    def _master(self, tx: Tx) -> TenantKeys:
        """The secret that opens the gateway's own key. Read each time, as another process may rotate it."""
        tx.lock("tenant_keys")
        row = tx.one("SELECT wrapped FROM tenant_keys WHERE tenant = ?", GATEWAY)
        if row is None:
            if not (candidates := self._secrets()):
                candidates = [_new_secret()]
                _write_private(self._file, candidates[0])
            master = _wrapper(candidates[0], self.installation)
            _make_key(tx, master, GATEWAY)
            return master
        secret = self._secret_of(row[0])
        if secret == _read_secret(self._next_file):
            _write_private(self._file, secret)  # finish a rotation that was cut short
        return _wrapper(secret, self.installation)

    def _secret_of(self, wrapped: bytes) -> str:
        if not (candidates := self._secrets()):
            raise SluicewayError(
                f"The secret for this data is missing. Restore {self._file} or set {SECRET_VARIABLE}."
            )
        for secret in candidates:
            if _opens(_wrapper(secret, self.installation), wrapped):
                return secret
        source = SECRET_VARIABLE if secret_in(SECRET_VARIABLE) else self._file
        raise SluicewayError(f"{source} is not the secret that this data was sealed with. Restore that one.")

    def _secrets(self) -> list[str]:
        if secret := secret_in(SECRET_VARIABLE):
            return [secret]
        return [secret for path in (self._file, self._next_file) if (secret := _read_secret(path))]


def secret_in(variable: str) -> str:
    """Without the line break that a secret keeps when it comes from a file."""
    return os.environ.get(variable, "").strip()


def _new_secret() -> str:
    return f"sws{FORMAT}_{secrets.token_hex(32)}"


def _read_secret(path: Path) -> str:
    try:
        secret = path.read_text("utf-8-sig", errors="replace").strip()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise SluicewayError(f"Cannot read the secret {path}: {error.strerror}.") from error
    if (marked := _SECRET_FORMAT.match(secret)) and int(marked[1]) > FORMAT:
        raise SluicewayError(newer(f"The secret {path}", int(marked[1])))
    return secret


def _opens(master: TenantKeys, wrapped: bytes) -> bool:
    try:
        master.unseal(wrapped, GATEWAY)
    except NewerSeal:
        raise
    except BrokenSeal:
        return False
    return True


def _make_key(tx: Tx, master: TenantKeys, tenant: str) -> bytes:
    key = os.urandom(32)
    tx.run("INSERT INTO tenant_keys VALUES (?, ?)", tenant, master.seal(key, tenant))
    return key


@functools.lru_cache(maxsize=8)
def _wrapper(secret: str, installation: str) -> TenantKeys:
    if _RANDOM_SECRET.fullmatch(secret):
        return TenantKeys(GATEWAY, hmac.digest(secret.encode(), installation.encode(), "sha256"))
    # Any other may be a passphrase, so it is stretched.
    key = hashlib.scrypt(secret.encode(), salt=installation.encode(), n=2**14, r=8, p=1, dklen=32)
    return TenantKeys(GATEWAY, key)


def _write_private(path: Path, text: str) -> None:
    """Whole or not at all: half a secret, left by a crash or a full disk, would be taken for the secret."""
    draft = path.with_name(f"{path.name}.draft")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise SluicewayError(f"Cannot write the secret {path}: {error.strerror}.") from error
