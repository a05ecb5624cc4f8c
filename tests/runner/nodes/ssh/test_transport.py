from rankdeck.runner.nodes.ssh.transport import Proxy


def test_closing_a_proxy_command_ends_its_children_too():
    proxy = Proxy("sh -c 'sleep 600 & echo up; wait'")
    with proxy.stream as stream:
        stream.settimeout(60)
        assert stream.recv(10) == b"up\n"
        proxy.close()
        # The stream ends only when no process holds it any more.
        assert stream.recv(10) == b""
