"""The line that lets a volunteer in, and the host's key behind it. This needs no torch."""

from __future__ import annotations

import datetime
import hashlib
import re
import secrets
import ssl
from pathlib import Path
from typing import NamedTuple

from es.core.errors import InputError
from es.core.files import read_text, replacing

_HOST = r"[A-Za-z0-9._-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\]"
_ADDRESS = re.compile(rf"({_HOST})(?::([0-9]{{1,5}}))?")
_LINE = re.compile(rf"seedwise://([0-9a-f]{{32}})@((?:{_HOST}):[0-9]{{1,5}})/([0-9a-f]{{64}})")
_MOST_BYTES = 4096


def check_installed() -> None:
    try:
        import cryptography  # noqa: F401
        import msgspec  # noqa: F401
        import websockets  # noqa: F401
    except ImportError as error:
        raise InputError(f"a swarm needs {error.name}: install the extra seedwise[swarm]") from None


def split_address(name: str, address: str, usual_port: int | None = None) -> tuple[str, int]:
    """An IPv6 host keeps its brackets."""
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    port = int(match[2]) if match and match[2] else usual_port
    if match is None or port is None or port >= 2**16:
        raise InputError(f"{name} must be HOST:PORT, as in 0.0.0.0:8765 or [::]:8765, not {address!r}")
    return match[1], port


def fingerprint_of(certificate: bytes) -> str:
    return hashlib.sha256(certificate).hexdigest()


class Invitation(NamedTuple):
    secret: str
    address: str
    fingerprint: str

    @classmethod
    def read(cls, source: str | Path) -> Invitation:
        """From the line, or from a file that holds it. No error shows the line, since it is a secret."""
        is_line = isinstance(source, str) and "seedwise:" in source
        line = str(source) if is_line else read_text(Path(source), _MOST_BYTES)
        if (match := _LINE.fullmatch(line.strip())) is None:
            what = "this" if is_line else source
            raise InputError(f"{what} is not a whole invitation, which is one line: seedwise://SECRET@HOST:PORT/PRINT")
        split_address("the invitation's address", match[2])
        return cls(*match.groups())

    def __repr__(self) -> str:
        return f"Invitation(to {self.address})"


class Credentials:
    """The host's invitation, and its key in a file beside that. Both are kept for a resume, unless `is_fresh`."""

    def __init__(self, path: Path, address: str, is_fresh: bool) -> None:
        self.path = path
        earlier = Invitation.read(path) if path.exists() else None
        key_file = path.with_name(f"{path.name}.key")
        if not key_file.exists():
            _write_privately(key_file, _new_key())
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.minimum_version = ssl.TLSVersion.TLSv1_3
        try:
            self.context.load_cert_chain(key_file)
            certificate = ssl.PEM_cert_to_DER_cert(ssl.PEM_HEADER + key_file.read_text().split(ssl.PEM_HEADER)[1])
        except (OSError, ValueError):
            raise InputError(f"{key_file} is not a host's key: move it away, and a new one is made") from None
        self.invitation = Invitation("", address, fingerprint_of(certificate))
        kept = None if is_fresh or earlier is None else earlier.secret
        self.may_be_awaited = kept is not None  # by the volunteers of an earlier start
        self.invite(kept)

    def invite(self, secret: str | None = None) -> None:
        """Write the invitation, by default with a new secret."""
        self.invitation = invitation = self.invitation._replace(secret=secret or secrets.token_hex(16))
        _write_privately(self.path, "seedwise://{}@{}/{}\n".format(*invitation).encode())


def _write_privately(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.touch(0o600, exist_ok=False)
        partial.write_bytes(data)


def _new_key() -> bytes:
    """A private key and then its certificate. Volunteers trust the fingerprint, so its name and dates mean nothing."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "seedwise")])
    now = datetime.datetime.now(datetime.UTC)
    dates = now, now + datetime.timedelta(days=3650)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *dates)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return private + certificate.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
