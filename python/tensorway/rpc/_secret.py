"""The secret of a job that meets through a store, and the signatures on the addresses that it puts there."""

from __future__ import annotations

import hmac
from dataclasses import dataclass, field

from .. import InvalidArgument
from . import _native

# Whoever reads a signature can test guesses at the secret off line. So a shorter secret, which may be a
# password, is not used for signing.
_MIN_SIGNING_SECRET_CHARS = 32


@dataclass(frozen=True)
class Key:
    """The configured secret, or else the user's key."""

    text: str = field(repr=False)
    # Where the user's key is; empty for a configured secret.
    file: str

    @staticmethod
    def of(config: _native.Config) -> Key:
        if config.secret:
            return Key(config.secret, "")
        file, text = _native.user_key()
        return Key(text, file)

    @property
    def signs(self) -> bool:
        return len(self.text) >= _MIN_SIGNING_SECRET_CHARS

    def mismatch(self, other: str) -> InvalidArgument:
        own = f"This one has none configured, and uses the key in {self.file}. " if self.file else ""
        return InvalidArgument(
            f"{other} and this worker have different secrets, or a stranger has changed the store. "
            f"{own}Set the same TENSORWAY_SECRET on every host"
        )


class JobSecret:
    """Derives the job's secret, and signs addresses with it.

    Signatures keep whoever can write the store from routing the workers' connections through itself.
    """

    def __init__(self, key: Key, nonce: bytes) -> None:
        def derive(purpose: bytes) -> bytes:
            return hmac.digest(key.text.encode(), b"tensorway " + purpose + b"\0" + nonce, "sha256")

        self.key = key
        # A configured secret is used as it is, since contexts and C++ workers without a store use it too.
        self.text = derive(b"secret").hex() if key.file else key.text
        self._signing_key = derive(b"signature") if key.signs else b""

    def sign(self, text: str) -> str:
        signature = hmac.digest(self._signing_key, text.encode(), "sha256") if self._signing_key else b""
        return f"{text} {signature.hex()}"

    def has_signed(self, signed: str) -> bool:
        return hmac.compare_digest(signed.encode(), self.sign(without_signature(signed)).encode())


def without_signature(signed: str) -> str:
    return signed.rpartition(" ")[0]
