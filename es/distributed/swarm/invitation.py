"""The line that lets a volunteer in, and the host's key behind it. This needs no torch."""

from __future__ import annotations

import datetime
import hashlib
import re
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

    def write(self, path: Path) -> None:
        _write_privately(path, "seedwise://{}@{}/{}\n".format(*self).encode())

    def __repr__(self) -> str:
        return f"Invitation(to {self.address})"


def load_key(path: Path) -> tuple[ssl.SSLContext, str]:
    """The host's side of TLS, and its certificate's fingerprint. The key is made if the file is missing."""
    if not path.exists():
        _write_privately(path, _new_key())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0  # No volunteer resumes a session, and a ticket can stall a client that has two threads.
    try:
        context.load_cert_chain(path)
        certificate = ssl.PEM_cert_to_DER_cert(ssl.PEM_HEADER + path.read_text().split(ssl.PEM_HEADER)[1])
    except (OSError, ValueError):
        raise InputError(f"{path} is not a host's key: move it away, and a new one is made") from None
    return context, fingerprint_of(certificate)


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
