"""Our side of one handshake: judging the host's key, and answering its demands for credentials."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import TypeVar

import asyncssh
from asyncssh import SSHKey, SSHKeyPair

from ..link import NodeDown, Prompter
from .keys import FilePair, KeyFile, agent_pairs, in_order, with_certificates
from .known_hosts import HostTrust
from .questions import TRIES, Deadline, Questions, one_line
from .settings import Settings

T = TypeVar("T")
_PASSWORD = "Password"
_PASSWORD_PROMPT = re.compile(r"(\S+'s |\(\S+\) )?password( for \S+)?", re.IGNORECASE)


class Login(asyncssh.SSHClient):
    def __init__(self, settings: Settings, trust: HostTrust, questions: Questions, route: Hashable) -> None:
        """Prepare one login. `route` tells apart machines that have the same address behind different jump hosts."""
        self.settings = settings
        self.trust = trust
        self.deadline = Deadline(settings.timeout)
        self.new_host_key: SSHKey | None = None
        self.used_password = False
        self.on_lost: Callable[[], None] | None = None
        self._questions = questions
        self._account = (route, settings.account)
        self._agent = asyncssh.SSHAgentClient(settings.agent) if settings.agent else None
        self._offers: list[KeyFile | SSHKeyPair] | None = None
        self._locked_key: str | None = None
        self._unanswered = False
        self._given: Counter[str] = Counter()
        self._may_start_dialogue = True

    @property
    def can_ask(self) -> bool:
        return self.settings.may_ask and self._questions.can_ask

    async def _ask(self, topic: Hashable, dialogue: Callable[[Prompter], Awaitable[T]]) -> T | None:
        return await self.deadline.excusing(self._questions.ask(topic, dialogue)) if self.can_ask else None

    def validate_host_public_key(self, host: str, addr: str, port: int, key: SSHKey) -> bool:
        """Whether to accept the host's key. asyncssh cannot wait here, so the dialer asks the user afterwards."""
        if key.public_data in [known.public_data for known in self.trust.keys]:
            return True
        if self.new_host_key is not None:
            return key == self.new_host_key  # A long connection exchanges keys again.
        self.new_host_key = key
        # With no file to save the key in, accept-new would take any key every time.
        saves_new = self.settings.checking == "accept-new" and self.settings.new_keys_file is not None
        return not self.trust.is_known and (saves_new or self.settings.checking == "no")

    def validate_host_ca_key(self, host: str, addr: str, port: int, key: SSHKey) -> bool:
        return key.public_data in [authority.public_data for authority in self.trust.authorities]

    async def public_key_auth_requested(self) -> list[SSHKeyPair] | None:
        settings = self.settings
        if self._offers is None:
            files = [file for path in settings.identity_files if (file := KeyFile.read(path))]
            held = await agent_pairs(self._agent) if self._agent else []
            self._offers = in_order(files, held, settings.identity_file, settings.identities_only)
        certificates = [*settings.certificate_files, *(f"{path}-cert.pub" for path in settings.identity_files)]
        while self._offers:
            offer = self._offers.pop(0)
            if isinstance(offer, SSHKeyPair):
                return with_certificates(offer, certificates)
            if key := offer.public or await self._unlock(offer):
                return with_certificates(FilePair(offer, key, self._unlock), certificates)
        return None

    async def _unlock(self, file: KeyFile) -> SSHKey | None:
        key = await self._ask(("passphrase", file.data), file.ask_passphrase)
        if key is None:
            self._locked_key = file.path
        return key

    async def password_auth_requested(self) -> str | None:
        return await self._secret(_PASSWORD)

    def kbdint_auth_requested(self) -> str | None:
        # A server may list this method and fail it without a question. Only an answer earns another go.
        may_start, self._may_start_dialogue = self._may_start_dialogue, False
        return "" if may_start else None

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        answers = []
        for prompt, _ in prompts:
            what = one_line(prompt).rstrip(":")
            is_password = _PASSWORD_PROMPT.fullmatch(what)
            answer = await self._secret(_PASSWORD if is_password else one_line(f"{instructions} {what}"))
            if answer is None:
                return None
            answers.append(answer)
            self._may_start_dialogue = True
        return answers

    async def _secret(self, what: str) -> str | None:
        topic = (self._account, what)
        question = f"{what} for {self.settings.account}"
        # Being asked for the same thing again means that the last answer was turned down.
        if self._given[what] >= TRIES:
            self._questions.refuse(topic)
        elif self._given[what] and not self._unanswered:
            self._questions.forget(topic)
            question = f"That was not accepted. {question}"
        answer = await self._ask(topic, lambda prompter: prompter.secret(question))
        self._unanswered = answer is None
        if answer is not None:
            self._given[what] += 1
            if what != _PASSWORD:
                self._questions.forget(topic)  # A one-time code is no use for the next connection.
        return answer

    def auth_completed(self) -> None:
        self.used_password = _PASSWORD in self._given
        self._close_agent()

    def connection_lost(self, exc: Exception | None) -> None:
        self._close_agent()
        if self.on_lost:
            self.on_lost()

    def _close_agent(self) -> None:
        if self._agent:
            self._agent.close()

    def refused(self) -> NodeDown:
        """Why the login failed. A password that was sent is not sent again unless the user asks."""
        settings = self.settings
        key_option = f" -i {shlex.quote(settings.identity_file)}" if settings.identity_file else ""
        install_key = f"install your key there: {settings.command('ssh-copy-id' + key_option)}"
        why = "none was given" if self.can_ask else "rankdeck cannot ask for it here"
        if self._given:
            self._questions.refuse((self._account, _PASSWORD))
            message = f"The password or code for {settings.account} was not accepted."
            return NodeDown("login", message, f"Try again, or {install_key}")
        if self._locked_key:
            message = f"The key {self._locked_key} needs its passphrase, and {why}."
            return NodeDown("login", message, f"Give it to the agent: ssh-add {shlex.quote(self._locked_key)}")
        if settings.identity_file and not os.path.isfile(settings.identity_file):
            message = f"The key {settings.identity_file} does not exist, and no other opens {settings.account}."
            return NodeDown("login", message, "Correct identity_file in cluster.toml.")
        if self._unanswered:
            message = f"{settings.account} wants a password, and {why}."
            return NodeDown("login", message, f"Enter it in a terminal, or {install_key}")
        message = f"{settings.account} accepted none of your keys."
        return NodeDown("login", message, f"Check the user name, or {install_key}")
