import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from rankdeck.runner.agent.model.readings import Driver, Gpu
from rankdeck.runner.doctor.torch_builds import RELEASES, TorchBuild, builds_of
from rankdeck.runner.doctor.torch_choice import Hardware, Pin, choose, choose_each, objection, parse_pin
from rankdeck.runner.errors import RankdeckError, UsageError


def machine(name, capability, cuda, architecture="x86_64"):
    return Hardware(name, (Gpu(0, name=name, capability=capability),), Driver(cuda=cuda), architecture)


def build(text):
    return TorchBuild.of(Version(text))


RTX_5070 = machine("desktop", (12, 0), (13, 0))
RTX_4070 = machine("laptop", (8, 9), (12, 8))
RTX_3070 = machine("attic", (8, 6), (12, 2))
GTX_1080 = machine("old", (6, 1), (13, 0))


@pytest.mark.parametrize(
    ("machines", "pin", "expected"),
    [
        ([Hardware("plain")], "auto", "2.13.0+cpu"),
        ([RTX_5070, Hardware("plain")], "auto", "2.13.0+cu130"),
        ([RTX_4070], "auto", "2.13.0+cu126"),
        ([GTX_1080], "auto", "2.13.0+cu126"),
        ([RTX_5070, RTX_4070, RTX_3070], "auto", "2.11.0+cu128"),
        ([RTX_5070, machine("volta", (7, 0), (12, 8))], "auto", "2.10.0+cu128"),
        ([machine("stale", (8, 6), (11, 8))], "auto", "2.7.1+cu118"),
        ([machine("spark", (12, 1), (13, 0), "aarch64")], "auto", "2.13.0+cu130"),
        ([Hardware("broken", driver=Driver(error="mismatch"))], "auto", "2.13.0+cu130"),
        ([RTX_3070], "2.5", "2.5.1+cu121"),
        ([RTX_5070], "2.14", "2.14.1+cu130"),
        ([RTX_5070], "2.16.1", "2.16.1+cu130"),
        ([RTX_5070, GTX_1080], "cpu", "2.13.0+cpu"),
    ],
)
def test_choices(machines, pin, expected):
    assert str(choose(machines, parse_pin(pin))) == expected


def test_where_none_suits_it_names_the_node_to_leave_out():
    with pytest.raises(RankdeckError, match=r"old: .* no kernels") as refusal:
        choose([RTX_5070, machine("new", (12, 0), (13, 0)), GTX_1080], Pin())
    assert "--nodes desktop,new" in refusal.value.fix


def test_a_pin_that_cannot_work_is_refused_with_one_that_can():
    with pytest.raises(RankdeckError, match=r"desktop: 2\.1\.0") as refusal:
        choose([RTX_5070, RTX_4070], parse_pin("2.1.0+cu121"))
    assert "--torch 2.11.0+cu128" in refusal.value.fix


def test_an_installed_build_is_kept_while_it_suits():
    assert str(choose([RTX_4070], Pin(), [build("2.6.0+cu124")])) == "2.6.0+cu124"
    assert str(choose([RTX_5070], Pin(), [build("2.6.0+cu124"), build("2.13.0+cpu")])) == "2.13.0+cu130"


def test_offline_only_the_wheels_count():
    assert choose([RTX_5070], Pin(), available=[build("2.13.0+cpu"), build("2.9.1")]).requirement == "torch==2.9.1"
    with pytest.raises(RankdeckError, match="cannot use its GPU") as refusal:
        choose([RTX_5070], Pin(), available=[build("2.13.0+cpu")])
    assert "--torch cpu" in refusal.value.fix


@pytest.mark.parametrize("text", ["", "latest", "2", "2.7+rocm6.3", "1.13.1", "2.13.0+cu118"])
def test_an_impossible_wish_is_a_usage_error(text):
    with pytest.raises(UsageError):
        choose([Hardware("plain")], parse_pin(text))


CARDS = st.tuples(
    st.sampled_from([(3, 5), (5, 2), (6, 1), (7, 0), (7, 5), (8, 6), (8, 9), (9, 0), (12, 0)]),
    st.sampled_from([(11, 4), (12, 2), (12, 8), (13, 0)]),
)


@given(st.lists(CARDS, min_size=1, max_size=4))
def test_it_finds_a_build_exactly_when_there_is_one(cards):
    machines = [machine(f"n{number}", *card) for number, card in enumerate(cards)]
    everything = [each for version in RELEASES for each in builds_of(version)]
    if suitable := [each for each in everything if not any(objection(each, one) for one in machines)]:
        assert choose(machines, Pin()) == choose(machines[::-1], Pin()) in suitable
    else:
        with pytest.raises(RankdeckError):
            choose(machines, Pin())


def test_pascal_and_blackwell_get_one_release_in_two_flavours():
    chosen = choose_each([GTX_1080, RTX_5070, RTX_4070], Pin(), [build("2.11.0+cu126")])
    assert list(map(str, chosen.values())) == ["2.11.0+cu126", "2.11.0+cu130", "2.11.0+cu128"]
    with pytest.raises(RankdeckError) as refusal:
        choose_each([GTX_1080, RTX_5070], parse_pin("2.13"))
    assert "--torch 2.11.0" in refusal.value.fix
