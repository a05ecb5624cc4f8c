import contextlib
import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.errors import UsageError

FSDP = """\
compute_environment: LOCAL_MACHINE
debug: false
distributed_type: FSDP
downcast_bf16: 'no'
fsdp_config:
  fsdp_offload_params: False
  use_orig_params: false
  fsdp_sharding_strategy: FULL_SHARD
  fsdp_transformer_layer_cls_to_wrap: LlamaDecoderLayer
gpu_ids: 0,1
machine_rank: 1
main_process_ip: 192.0.2.10
main_process_port: 29511
mixed_precision: bf16
num_machines: 2
num_processes: 4
rdzv_backend: static
tpu_env: []
use_cpu: false
"""


def test_settings_become_the_variables_that_accelerate_reads(imported):
    result = imported(FSDP, hosts=["dev@laptop"], command="train.py")
    assert [(n.host, n.nproc, n.gpus) for n in result.nodes] == [("192.0.2.10", 2, (0, 1)), ("dev@laptop", 2, (0, 1))]
    assert result.job.port == 29511
    assert result.job.env == {
        "ACCELERATE_MIXED_PRECISION": "bf16",
        "ACCELERATE_USE_FSDP": "true",
        "FSDP_USE_ORIG_PARAMS": "false",
        "FSDP_SYNC_MODULE_STATES": "true",
        "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
        "FSDP_MIN_NUM_PARAMS": "100000000",
        "FSDP_OFFLOAD_PARAMS": "false",
        "FSDP_SHARDING_STRATEGY": "FULL_SHARD",
        "FSDP_TRANSFORMER_CLS_TO_WRAP": "LlamaDecoderLayer",
    }
    assert "rdzv_backend" in result.notes and "tpu" not in result.notes


def test_settings_that_would_have_no_effect_are_named(imported):
    result = imported("num_processes: 4\ngpu_ids: 0-3\nfsdp_config:\n  fsdp_version: 2\n")
    assert "Dropped gpu_ids 0-3" in result.notes and "Dropped fsdp_config" in result.notes and not result.job.env


def test_no_host_is_invented(imported):
    result = imported(f"```yaml\n{FSDP}```".replace("machines: ", "machines:\u00a0"))
    assert len(result.nodes) == 1 and "does not name 1 of them" in result.notes
    with pytest.raises(UsageError, match="does not name 2"):
        imported(FSDP.replace("192.0.2.10", "null"))


def test_one_machine_is_this_one(imported):
    (node,) = imported("distributed_type: 'NO'\nnum_processes: 1\nuse_cpu: true\n").nodes
    assert (node.local, node.gpus) == (True, ())


@pytest.mark.parametrize(
    "text", ["distributed_type: XLA", "num_machines: two", "num_machines: [1", "num_machines: [1]"]
)
def test_refusals(imported, text):
    with pytest.raises(UsageError):
        imported(text)


@given(st.integers(1, 5), st.integers(1, 8), st.sampled_from([yaml.dump, lambda v: json.dumps(v, indent="\t")]))
def test_processes_are_shared_out(imported, machines, each, dump):
    text = dump({"distributed_type": "MULTI_GPU", "num_machines": machines, "num_processes": machines * each})
    result = imported(text, hosts=[f"h{number}" for number in range(machines)])
    assert [node.nproc for node in result.nodes] == [each] * machines


KEYS = st.sampled_from(
    ["num_processes", "gpu_ids", "main_process_ip", "main_process_port", "fsdp_config", "fsdp_x", "use_cpu"]
)
VALUES = st.recursive(
    max_leaves=4,
    base=st.none() | st.integers(-2, 9) | st.text(max_size=6),
    extend=lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
)


@given(st.dictionaries(KEYS, VALUES))
def test_any_document_is_read_or_refused(imported, document):
    with contextlib.suppress(UsageError):
        assert imported(json.dumps({"num_machines": 1, **document})).nodes
