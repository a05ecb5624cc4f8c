from types import SimpleNamespace

from rankdeck.runner.nodes.ssh.transport import Proxy, no_route


def test_closing_a_proxy_command_ends_its_children_too():
    proxy = Proxy("sh -c 'sleep 600 & echo up; wait'")
    with proxy.stream as stream:
        stream.settimeout(60)
        assert stream.recv(10) == b"up\n"
        proxy.close()
        # The stream ends only when no process holds it any more.
        assert stream.recv(10) == b""


def test_no_route_on_macos_names_the_local_network_permission(monkeypatch):
    settings = SimpleNamespace(place="laptop", port=22)
    assert "Local Network" not in no_route(settings).fix
    monkeypatch.setattr("sys.platform", "darwin")
    assert "Local Network" in no_route(settings).fix
