"""The form that adds a node, against a real sshd."""

from rankdeck.runner.config import load_config
from tests.tui.driving import opened


async def test_a_password_is_asked_once_even_if_no_key_is_installed(terminal, make_lab):
    lab = make_lab(1)
    host = lab["n1"]
    host.password("open sesame")
    host.sshd("PasswordAuthentication yes")
    host.write(".ssh/authorized_keys", "", 0o600)
    path = lab.project({"cluster.toml": "[nodes.op]\n"}) / "cluster.toml"
    with lab.as_operator():
        async with opened(load_config(path), size=(130, 36)) as screen:
            await screen.shows("1/1 nodes")
            await screen.press("a")
            await screen.type("n1\n")
            await screen.shows("Password for")
            await screen.press("escape")
            await screen.shows("wants a password")
            await screen.press("escape")
            await screen.shows("Name the machine")
            await screen.press("enter")
            await screen.shows("Password for")
            await screen.type("open sesame\n")
            await screen.shows("Install your key?")
            await screen.press("escape")
            await screen.until(lambda: "2/2 nodes" in screen.text or "Password for" in screen.text)
            assert "Password for" not in screen.text
    assert (host.home / ".ssh/authorized_keys").read_text() == ""
