"""One attempt to connect and log in, with each failure put in the user's terms."""

import socket

import asyncssh
from asyncssh import SSHClientConnection

from ..link import NodeDown
from . import transport
from .login import Login
from .questions import one_line
from .settings import Settings

# Three missed keepalives end a connection, so a dead peer is noticed after four intervals.
KEEPALIVE_INTERVAL = 2.5
_WINDOW = 8 << 20


async def handshake(login: Login, jump: SSHClientConnection | None) -> SSHClientConnection:
    settings = login.settings
    proxy = None
    try:
        if settings.proxy_command and not jump:
            proxy = transport.Proxy(settings.proxy_command)
            login.on_lost = proxy.close
        try:
            return await login.deadline.enforce(_open(login, jump, proxy.stream if proxy else None))
        except BaseException:
            if proxy:
                proxy.close()
            raise
    except (asyncssh.Error, OSError, ValueError) as error:
        raise _explain(error, login, proxy.complaint if proxy else "") from None


async def _open(login: Login, jump: SSHClientConnection | None, stream: socket.socket | None) -> SSHClientConnection:
    settings, trust = login.settings, login.trust
    if not jump and not stream:
        stream = await transport.dial(settings)
    # Configuration, keys and the agent are all ours to handle: asyncssh is told to read none of them.
    return await asyncssh.connect(
        settings.hostname,
        settings.port,
        sock=stream,
        tunnel=jump,
        config=None,
        client_factory=lambda: login,
        username=settings.user,
        client_keys=None,
        preferred_auth=settings.methods or ["none"],
        gss_host=settings.hostname if "gssapi-with-mic" in settings.methods else None,
        gss_kex=False,
        # `login` judges the key. Given the trusted ones, asyncssh would offer only their types, and a host whose
        # key has changed to another type would fail without showing it.
        known_hosts=([], [], trust.revoked),
        host_key_alias=settings.host_key_alias,
        server_host_key_algs=trust.algorithms,
        x509_trusted_certs=None,
        kex_algs="^curve25519-sha256",
        encryption_algs="^aes128-gcm@openssh.com",
        compression_algs=None,
        login_timeout=0,
        keepalive_interval=KEEPALIVE_INTERVAL,
        keepalive_count_max=3,
        utf8_decode_errors="replace",
        request_pty=False,
        window=_WINDOW,
    )


def _explain(error: Exception, login: Login, complaint: str) -> NodeDown:
    settings = login.settings
    detail = one_line(str(error))
    look_closer = f"See what ssh says: {settings.command('ssh -v')}"
    if isinstance(error, asyncssh.PermissionDenied):
        return login.refused()
    if "too many authentication failures" in detail.lower():
        down = login.refused()
        fix = f"{down.fix} (With many keys in the agent, name the right one as identity_file.)"
        return NodeDown("login", down.message, fix)
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        if login.new_host_key and login.trust.is_known:
            return login.trust.changed(login.new_host_key)
        return NodeDown("host key", f"{detail}.", look_closer)
    if isinstance(error, asyncssh.ChannelOpenError):
        return _explain_jump(error, settings)
    if isinstance(error, TimeoutError):
        return transport.timed_out(settings)
    if complaint:
        return NodeDown("lost", f"The ProxyCommand for {settings.alias} ended: {complaint}", look_closer)
    if isinstance(error, asyncssh.KeyExchangeFailed):
        return NodeDown("ssh config", f"No encryption could be agreed with {settings.place}.", look_closer)
    return NodeDown("lost", f"The connection to {settings.place} ended before login: {detail}.", look_closer)


def _explain_jump(error: asyncssh.ChannelOpenError, settings: Settings) -> NodeDown:
    """Explain a jump host's failure to connect, of which it passes on only a line of text."""
    if error.code == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED:
        message = f"The jump host does not allow connections to {settings.place}."
        return NodeDown("refused", message, "Its sshd_config needs AllowTcpForwarding yes.")
    for word, failure in (
        ("refused", transport.refused),
        ("timed out", transport.timed_out),
        ("name", transport.unknown_name),
    ):
        if word in error.reason.lower():
            return failure(settings)
    if "connection closed" in error.reason.lower():
        return NodeDown("lost", f"The connection to the jump host for {settings.place} was lost.")
    return transport.no_route(settings)
