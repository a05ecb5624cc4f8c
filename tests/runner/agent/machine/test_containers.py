"""Choosing an engine and starting it, with a stand-in `docker` as the only program on PATH."""

import resource

import pytest

from rankdeck.runner.agent.machine import containers
from rankdeck.runner.agent.model.spec import NodeSpec

DENIED = "echo 'permission denied while trying to connect to the Docker daemon socket' >&2"


@pytest.fixture
def docker(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "docker").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "docker").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return install


@pytest.mark.parametrize("info", ["echo ' []'", "false"], ids=["24 to 28.0", "other versions"])
def test_a_user_outside_the_docker_group_is_told_so(docker, info):
    docker(f'{DENIED}; [ "$1" = info ] && {info}')
    obstacle = containers.obstacle("image")
    assert obstacle.kind == "no daemon" and "docker group" in obstacle.message and "usermod" in obstacle.fix


def test_a_daemon_that_answers_may_lack_the_image(docker):
    docker("[ \"$1\" = info ] && echo 'Ubuntu 24.04 [name=seccomp]'")
    assert containers.obstacle("image").kind == "no image"


def test_a_container_gets_the_hosts_file_limit_and_nccls_setting_unless_the_job_has_its_own(docker, monkeypatch):
    def command(**settings):
        node = NodeSpec("a", "python3", "/w", gpus=("GPU-0",), container="image")
        return containers.run_command("docker", node, "label", [], settings, {}, ["python3"])[0]

    docker("echo 'Ubuntu 24.04 []'")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 524288))
    assert {"--ulimit=nofile=524288", "--env=NCCL_CUMEM_HOST_ENABLE=0"} <= set(command())
    assert [word for word in command(NCCL_CUMEM_HOST_ENABLE="1") if "CUMEM" in word] == [
        "--env=NCCL_CUMEM_HOST_ENABLE=1"
    ]
