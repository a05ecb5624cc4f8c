import types

from rankdeck.runner.agent import sampler


def test_traffic_through_stacked_devices_counts_once(monkeypatch):
    names = ["stand-in0", "stand-in0p1", "dm-90", "md90", "loop90"]
    counters = {name: types.SimpleNamespace(read_bytes=5, write_bytes=7) for name in names}
    monkeypatch.setattr("psutil.disk_io_counters", lambda **_: counters)
    monkeypatch.setattr("os.path.exists", lambda path: path == "/sys/block/stand-in0/device")
    assert sampler._disk_counters() == (5, 7)
