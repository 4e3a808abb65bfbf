"""A Git source's Secret, with Flux's keys, and which servers each part of it may be shown to.

Secrets reach git through its environment and through files that last for one command.
"""

import base64
import functools
import shlex
import ssl
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from kubedbt_controller.errors import Permanent
from kubedbt_controller.sources.process import CommandError, output_of
from kubedbt_controller.sources.remote import Remote
from kubedbt_core.errors import did_you_mean

_SSH_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=15",
    "GlobalKnownHostsFile=/dev/null",
    "IdentitiesOnly=yes",
    # This one exchange costs several times the rest of a poll. ML-KEM stays, where ssh has it.
    "KexAlgorithms=-sntrup761*",
    "LogLevel=ERROR",
    "PreferredAuthentications=publickey",
    "ServerAliveInterval=10",
    "StrictHostKeyChecking=yes",
    "UpdateHostKeys=no",
)


class Credentials:
    def __init__(self, secret: Mapping[str, bytes], source: Remote) -> None:
        self._source = source
        self._values = {
            key: value.decode("utf-8-sig", "replace").replace("\r\n", "\n").strip()
            for key, value in secret.items()
        }

    def route(self, remote: Remote) -> Remote:
        """A submodule beside an HTTP source is often listed by an ssh URL, for its authors."""
        source = self._source
        beside = remote.host == source.host and source.scheme != "ssh"
        if beside and remote.scheme == "ssh" and not self._get("identity"):
            return source._replace(path="/" + remote.path.lstrip("/"))
        return remote

    def authorization(self, remote: Remote) -> str:
        """The HTTP header's value, or "" where the request is to be anonymous."""
        if not self._is_own(remote):
            return ""
        if token := self._get("bearerToken"):
            if not (token.isascii() and token.isprintable()):
                raise _invalid('its "bearerToken" is not one line of ASCII')
            return f"Bearer {token}"
        user, password = self._get("username") or self._source.user, self._get("password")
        if not (user or password):
            return ""
        # Hosts that take a token as the password ask only that the user is not empty.
        return "Basic " + base64.b64encode(f"{user or 'git'}:{password}".encode()).decode()

    def advice(self, remote: Remote) -> str:
        """What to do when an HTTP server turns us away."""
        if not self._is_own(remote):
            return f"The Secret's credentials are sent to {self._source.origin} alone."
        if self.authorization(remote):
            return "Check that the Secret's credentials are current and may read it."
        keys = f" The Secret has only {', '.join(sorted(self._values))}." if self._values else ""
        return (
            "If it is private, set spec.source.git.secretRef to a Secret with "
            f'"username" and "password", or "bearerToken".{keys}'
        )

    def tls(self, remote: Remote) -> ssl.SSLContext:
        return _tls_context(self._authority(), self._client_certificate(remote))

    def mask(self, text: str) -> str:
        """For words that come from a server, which may repeat what it was sent."""
        header = self.authorization(self._source).partition(" ")[2]
        for value in filter(None, (header, self._get("password"), self._get("bearerToken"))):
            text = text.replace(value, "***")
        return text

    @contextmanager
    def for_git(self, remote: Remote) -> Iterator[dict[str, str]]:
        """The environment in which git reaches this one remote."""
        if remote.scheme == "ssh":
            with self.ssh(remote) as command:
                yield {"GIT_SSH_COMMAND": shlex.join(command), "GIT_SSH_VARIANT": "ssh"}
            return
        env: dict[str, str] = {}
        if header := self.authorization(remote):
            env |= {
                "GIT_CONFIG_COUNT": "1",
                "GIT_CONFIG_KEY_0": f"http.{remote.origin}.extraHeader",
                "GIT_CONFIG_VALUE_0": f"Authorization: {header}",
            }
        system = ssl.get_default_verify_paths().cafile
        bundle = Path(system).read_text("utf-8") if system else ""
        with _files(bundle + "\n" + self._authority(), self._client_certificate(remote)) as paths:
            env["GIT_SSL_CAINFO"] = paths[0]
            if self._client_certificate(remote):
                env["GIT_SSL_CERT"] = paths[1]
            yield env

    @contextmanager
    def ssh(self, remote: Remote) -> Iterator[list[str]]:
        """An ssh command line that lacks the destination."""
        if remote.host != self._source.host:
            raise Permanent(
                "AuthenticationFailed",
                f"{remote} is on another host than the source, and the Secret's key is for "
                f"{self._source.host} alone. Refer to it by a public https URL.",
            )
        for key in ("identity", "known_hosts"):
            if not self._get(key):
                near = did_you_mean(key, self._values).replace("Did you mean", "Is it under")
                raise Permanent(
                    "InvalidSecret",
                    f'{remote} needs spec.source.git.secretRef to name a Secret with "identity" '
                    f'(a private key) and "known_hosts", and there is no "{key}".{near}',
                )
        identity = _unlocked(self._get("identity"), self._get("password"))
        with _files(identity, self._get("known_hosts")) as (key_file, hosts_file):
            options = (*_SSH_OPTIONS, f'UserKnownHostsFile="{hosts_file}"')
            yield ["ssh", "-F", "/dev/null", "-i", key_file, *(f"-o{each}" for each in options)]

    def _get(self, key: str) -> str:
        return self._values.get(key, "")

    def _is_own(self, remote: Remote) -> bool:
        source = self._source
        upgraded = (source.scheme, source.port, remote.scheme, remote.port) == _UPGRADE
        return remote.origin == source.origin or (upgraded and remote.host == source.host)

    def _authority(self) -> str:
        return self._get("ca.crt") or self._get("caFile")

    def _client_certificate(self, remote: Remote) -> str:
        pair = f"{self._get('tls.crt')}\n{self._get('tls.key')}".strip()
        return pair if self._is_own(remote) else ""


_UPGRADE = ("http", 80, "https", 443)


def _invalid(why: str) -> Permanent:
    return Permanent("InvalidSecret", f"The source's Secret cannot be used: {why}.")


@contextmanager
def _files(*texts: str) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(index)) for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.touch(0o600)
            path.write_text(text + "\n", "utf-8")
        yield [str(path) for path in paths]


@functools.lru_cache(maxsize=128)
def _tls_context(authority: str, client_certificate: str) -> ssl.SSLContext:
    """Kept, because loading the system's authorities costs ten times the rest of a poll."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # As git does, take an intermediate authority's certificate for a root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_default_certs()
    with _files(authority, client_certificate) as (authority_file, certificate_file):
        try:
            if authority:
                context.load_verify_locations(authority_file)
        except ssl.SSLError:
            raise _invalid('its "ca.crt" is not a PEM certificate') from None
        try:
            if client_certificate:
                context.load_cert_chain(certificate_file, password="")
        except ssl.SSLError:
            raise _invalid('its "tls.crt" and "tls.key" are not a PEM pair') from None
    return context


@functools.lru_cache(maxsize=1024)
def _unlocked(identity: str, passphrase: str) -> str:
    """The key with no passphrase. Kept, because unlocking is slow by design."""
    with _files(identity) as (path,):
        try:
            with output_of(
                ["ssh-keygen", "-p", "-N", "", "-f", path],
                what="Unlocking the Secret's key",
                seconds=30,
                stdin=f"{passphrase}\n".encode(),
            ) as output:
                output.read()
        except CommandError:
            raise _invalid(
                'its "identity" is not an SSH private key, or needs its passphrase in "password"'
            ) from None
        return Path(path).read_text()
