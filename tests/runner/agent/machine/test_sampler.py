import types

from rankdeck.runner.agent.machine import sampler


def test_traffic_through_stacked_devices_counts_once(monkeypatch):
    names = ["stand-in0", "stand-in0p1", "dm-90", "md90", "loop90"]
    counters = {name: types.SimpleNamespace(read_bytes=5, write_bytes=7) for name in names}
    monkeypatch.setattr("psutil.disk_io_counters", lambda **_: counters)
    monkeypatch.setattr("os.path.exists", lambda path: path == "/sys/block/stand-in0/device")
    assert sampler._disk_counters() == (5, 7)


def test_only_an_rdma_port_that_is_up_counts(tmp_path):
    state = tmp_path / "mlx5_0/ports/1/state"
    state.parent.mkdir(parents=True)
    for text, active in (("1: DOWN\n", False), ("4: ACTIVE\n", True)):
        state.write_text(text)
        assert sampler.has_active_rdma_port(tmp_path) == active
    assert not sampler.has_active_rdma_port(tmp_path / "absent")
