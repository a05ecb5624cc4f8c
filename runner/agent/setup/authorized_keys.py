"""Lets the user's key in, as ssh-copy-id does."""

import os

from ..base.wire import Refusal
from ..tunnel import key_lines


def authorize(public_key: str) -> None:
    """Append the key, unless it is there."""
    path = key_lines.authorized_keys()
    blob = public_key.split()[1].encode()
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with key_lines.locked(), open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.seek(0)
            present = file.read()
            if not any(blob in line.split() for line in present.splitlines() if not line.startswith(b"#")):
                gap = b"\n" if present and not present.endswith(b"\n") else b""
                file.write(gap + public_key.encode() + b"\n")
    except OSError as error:
        raise Refusal(f"Cannot write {path}: {error.strerror}.", "Check its owner and permissions.") from None
