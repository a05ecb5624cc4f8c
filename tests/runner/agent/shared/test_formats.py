"""Telling whole checkpoints from broken ones, on files that torch really writes."""

import pickle

import pytest

from rankdeck.runner.agent.shared.finished import unfinished
from rankdeck.runner.agent.shared.formats import inspect
from rankdeck.runner.agent.shared.model import Change, File

pytestmark = pytest.mark.torch


def test_a_torch_save_that_is_cut_short_or_interrupted_is_not_whole(tmp_path):
    import torch

    path, shared = tmp_path / "model.pt", torch.ones(8)
    state = {"7": shared, "view": shared[2:], "2024": {"99": shared}, "other": torch.zeros(3)}
    torch.save(state, path)
    assert inspect(path) == (True, ())
    path.write_bytes(path.read_bytes()[:-30])
    assert inspect(path) == (False, ())
    with pytest.raises((AttributeError, pickle.PicklingError)):
        torch.save({**state, "cannot be pickled": lambda: 0}, path)
    assert inspect(path) == (False, ())
    with torch.serialization._open_zipfile_writer(str(path)) as real, pytest.raises(KeyboardInterrupt):

        class Interrupted:
            def write_record(self, name, *details):
                if name == "data/1":
                    raise KeyboardInterrupt
                real.write_record(name, *details)

        torch.serialization._save(state, Interrupted(), pickle, 2, False)
    assert inspect(path) == (False, ())


def test_the_index_of_a_distributed_checkpoint_names_its_parts(tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    dcp.save({"weight": torch.ones(3)}, checkpoint_id=tmp_path, no_dist=True)
    assert inspect(tmp_path / ".metadata") == (True, ("__0_0.distcp",))


def test_an_exported_program_and_a_checkpoint_without_collectives_are_whole(tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    torch.export.save(torch.export.export(torch.nn.Linear(2, 1), (torch.ones(2),)), tmp_path / "model.pt2")
    dcp.save({"weight": torch.ones(3)}, checkpoint_id=tmp_path, no_dist=True, use_collectives=False)
    changes = {path.name: Change(File(1, 1), *inspect(path)) for path in tmp_path.iterdir()}
    assert changes.keys() == {"model.pt2", "__0.metadata", "__0_0.distcp"} and unfinished(changes) is None
    del changes["__0.metadata"]
    assert unfinished(changes) == "__0_0.distcp"
