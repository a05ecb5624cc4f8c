"""Telling a hang from quiet work. These are written-out pulses; test_nccl_hangs.py has live ones."""

from rankdeck.runner.agent.keeper.stalls import Pulse, awaited, standstill


def pulse(rank, collectives, still=60, idle=60, **others):
    return Pulse(rank, f"n{rank}", still, idle, collectives, **others)


def test_ranks_that_spin_in_nccl_do_not_hide_the_one_that_is_behind():
    pulses = [pulse(0, 8, idle=0, spins=True), pulse(1, 7, spins=True), pulse(2, 8, idle=0, spins=True)]
    assert standstill(pulses) == 60
    assert [suspect.rank for suspect in awaited(pulses)] == [1]


def test_a_rank_that_computes_while_the_others_wait_is_progress():
    assert standstill([pulse(0, 8, waiting=True), pulse(1, 7, idle=0, spins=True)]) == 0
    assert standstill([pulse(0, 8, idle=0, spins=True), pulse(1, 8, idle=0, spins=True)]) == 0


def test_before_the_first_collective_the_rank_outside_torch_distributed_is_awaited():
    assert [suspect.rank for suspect in awaited([pulse(0, None, waiting=True), pulse(1, None)])] == [1]


def test_where_all_wait_alike_no_one_is_blamed():
    pulses = [pulse(rank, 8, idle=0, waiting=True, spins=True) for rank in range(2)]
    assert standstill(pulses) == 60 and awaited(pulses) == []


def test_a_rank_that_is_behind_and_itself_waits_in_nccl_is_no_progress():
    assert standstill([pulse(rank, 8 - rank, idle=0, waiting=True, spins=True) for rank in range(2)]) == 60


def test_a_count_raised_by_earlier_sends_neither_hides_work_nor_shifts_the_blame():
    waits = pulse(1, 8, idle=0, waiting=True, spins=True)
    assert standstill([pulse(0, 20, idle=0, spins=True), waits]) == 0
    assert [suspect.rank for suspect in awaited([pulse(0, 20, spins=True), waits])] == [0]
