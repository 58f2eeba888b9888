"""How a connection opens: protocol version, shared secret, then the model's identity."""

import hmac
import ipaddress
import os
import secrets
import socket
import struct

import msgspec

from afdserve.config import Endpoint
from afdserve.errors import ConfigError, Refused
from afdserve.exchange.control.channel import MAX_MESSAGE_BYTES, Channel
from afdserve.exchange.control.messages import (
    PROTOCOL_VERSION,
    Caller,
    Challenge,
    Hello,
    Identity,
    Welcome,
)

TOKEN = "AFD_TOKEN"
HANDSHAKE_TIMEOUT_S = 5.0

_WRONG_TOKEN = f"the two sides have different {TOKEN} values. Set the same secret on both"
_FIXES = {
    "checkpoint": "These are fingerprints of the routed experts: give both sides the same ones",
    "dtype": "Pass the same --dtype to both sides",
    "quantization": "Give both sides experts that are quantised alike",
}


def _proof(role: bytes, nonce: bytes) -> bytes:
    return hmac.digest(os.environ.get(TOKEN, "").strip().encode(), role + nonce, "sha256")


def _check_same_user(sock: socket.socket) -> None:
    """An abstract Unix socket has no file permissions to do this."""
    if sock.family == socket.AF_UNIX:
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("3i", credentials)[1] != os.geteuid():
            raise PermissionError("the peer runs as another user")


def check_may_listen(host: str) -> None:
    """Refuse an address that other hosts can reach, unless there is a secret."""
    try:
        addresses = [info[4][0] for info in socket.getaddrinfo(host, None)]
    except socket.gaierror as error:
        raise ConfigError(f"The host {host!r} is unknown ({error}). Check its name.") from None
    exposed = not all(ipaddress.ip_address(address).is_loopback for address in addresses)
    if exposed and not os.environ.get(TOKEN, "").strip():
        raise ConfigError(
            f"Listening on {host} needs a shared secret. Set {TOKEN} to the same value for every "
            "rank (`openssl rand -hex 32` makes one), or listen on 127.0.0.1."
        )


def _fields(identity: Identity) -> dict[str, object]:
    fields = msgspec.structs.asdict(identity)
    del fields["settings"]
    names = {f"expert layer {at}": name for at, name in enumerate(identity.layers)}
    fields["layers"] = f"{len(names)} expert layers"
    return {**fields, **names, **dict(identity.settings)}


def check_identity(attention: Identity, ffn: Identity) -> None:
    ours, theirs = _fields(attention), _fields(ffn)
    # Most other differences change the fingerprint too, and say more.
    for field in sorted(ours | theirs, key=lambda field: field == "checkpoint"):
        if ours.get(field) != theirs.get(field):
            fix = _FIXES.get(field, "Give both sides the same experts and model flags")
            raise Refused(
                f"{field} differs: attention has {ours.get(field)}, the FFN rank has "
                f"{theirs.get(field)}. {fix}"
            )


def dial(
    address: Endpoint | str, caller: Caller | None = None, identity: Identity | None = None
) -> tuple[Channel, Welcome]:
    """Open a connection to an FFN rank, by TCP or by the name of its abstract Unix socket."""
    if isinstance(address, str):
        channel = Channel(socket.socket(socket.AF_UNIX))
    else:
        channel = Channel(socket.create_connection(address, HANDSHAKE_TIMEOUT_S))
    try:
        if isinstance(address, str):
            channel.socket.connect(f"\0{address}")
        _check_same_user(channel.socket)
        challenge = channel.expect(Challenge, HANDSHAKE_TIMEOUT_S)
        if challenge.protocol != PROTOCOL_VERSION:
            raise Refused(
                f"protocol version differs: this side has {PROTOCOL_VERSION}, the FFN rank has "
                f"{challenge.protocol}. Install the same afdserve release on both"
            )
        nonce = secrets.token_bytes(16)
        channel.send(Hello(nonce, _proof(b"caller", challenge.nonce), caller, identity))
        welcome = channel.expect(Welcome, HANDSHAKE_TIMEOUT_S)
        if not hmac.compare_digest(welcome.proof, _proof(b"ffn", nonce)):
            raise Refused(_WRONG_TOKEN)
    except BaseException:
        channel.close()
        raise
    channel.limit = MAX_MESSAGE_BYTES
    return channel, welcome


def greet(channel: Channel) -> tuple[Hello, bytes]:
    """The FFN rank's half. Returns the caller's Hello and the proof for the Welcome."""
    _check_same_user(channel.socket)
    nonce = secrets.token_bytes(16)
    channel.send(Challenge(PROTOCOL_VERSION, nonce))
    hello = channel.expect(Hello, HANDSHAKE_TIMEOUT_S)
    if not hmac.compare_digest(hello.proof, _proof(b"caller", nonce)):
        raise Refused(_WRONG_TOKEN)
    channel.limit = MAX_MESSAGE_BYTES
    return hello, _proof(b"ffn", hello.nonce)
