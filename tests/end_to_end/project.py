"""A project on test hosts, driven through the commands as a user would."""

import json

import tomli_w

from tests.lab import wait_until
from tests.lab.host import UID

# Ranks take orders from a file in their node's home, so that a test can time a fault without sleeping.
ORDERS = """
import os, signal, sys, time

RANK, RESTARTS = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])

def obey():
    path = os.path.expanduser("~/order")
    if os.path.exists(path):
        order = open(path).read()
        if order.endswith("\\n"):
            os.remove(path)
            exec(order)
"""
DDP = f"""{ORDERS}
import torch, torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for step in range(10**9):
    model(torch.ones(2, 4)).sum().backward()
    if step == 0:
        print(f"training: restarts {{RESTARTS}}, world {{dist.get_world_size()}}")
    obey()
    time.sleep(0.05)
"""
# For what does not depend on torch; it starts ten times as fast.
PLAIN = f"""{ORDERS}
print(f"training: restarts {{RESTARTS}}, world {{os.environ['WORLD_SIZE']}}")
while True:
    obey()
    time.sleep(0.05)
"""


class Project:
    def __init__(self, lab, script=PLAIN, nodes=None, files=None, **job):
        """With the PLAIN script the launcher is `env`; with any other it is torchrun unless `job` says."""
        self.lab = lab
        self.config = {
            "defaults": {"python": lab.python},
            "nodes": nodes or {host.name: {} for host in lab.hosts},
            "jobs": {"train": {"command": "train.py", **({"launcher": "env"} if script is PLAIN else {}), **job}},
        }
        self.folder = lab.project({"train.py": script, **(files or {})})
        self.save()

    def save(self):
        self.lab.project({"cluster.toml": tomli_w.dumps(self.config)})

    def start(self, *options):
        """Launch, and return the run's id once every rank trains."""
        run = self.lab.rankdeck("run", "--detach", *options, check=True).stdout.strip()
        self.await_training(run=run)
        return run

    def await_training(self, attempt=1, hosts=None, run=""):
        for host in hosts or [self.lab[name] for name in self.config["nodes"]]:
            self.await_log(host, f"training: restarts {attempt - 1},", run)

    def log(self, host, run=""):
        paths = sorted(host.home.glob(f".local/state/rankdeck/*/runs/{run}*/output.log"))
        return "".join(path.read_text(errors="replace") for path in paths)

    def await_log(self, host, text, run=""):
        try:
            wait_until(lambda: text in self.log(host, run), 120, f"{text!r} in the log of {host.name}")
        except BaseException:
            # Shown by pytest where the test fails.
            print(*(self.log(other, run)[-3000:] for other in self.lab.hosts), sep="\n")
            raise

    def record(self, host):
        """The newest record on a host, read from its disk: no operator connects for this."""

        def read():
            try:
                return json.loads(max(host.home.glob(".local/state/rankdeck/*/runs/*/record.json")).read_text())
            except (OSError, ValueError):
                return None

        return wait_until(read, what=f"a record on {host.name}")

    def await_record(self, host, **fields):
        wait_until(lambda: fields.items() <= self.record(host).items(), 120, f"{fields} on {host.name}")

    def runs(self):
        return json.loads(self.lab.rankdeck("runs", "--json").stdout)["runs"]

    def await_run(self, condition):
        return wait_until(lambda: next(filter(condition, self.runs()[:1]), None), 120, "the run to change")

    def await_state(self, state):
        return self.await_run(lambda run: run["state"] == state)

    def await_finding(self, name):
        run = self.await_run(lambda run: name in [finding["id"] for finding in run["findings"]])
        return next(finding for finding in run["findings"] if finding["id"] == name)

    def await_nothing_left(self, hosts=None):
        for host in hosts or self.lab.hosts:
            wait_until(lambda host=host: not host.processes(), what=f"no process on {host.name}")


def order(host, code):
    # A rank deletes its order at once, so the file gets its name last.
    host.write("order.new", f"{code}\n").rename(host.home / "order")


def processes(host, word):
    """The processes on `host` that have `word` in their command line."""
    return [process for process in host.processes() if word in " ".join(process.info["cmdline"])]


def ranks(host):
    return processes(host, "train.py")


def temporary_files(host):
    """The user's own; the checkout too may be mounted there."""
    paths = [path for place in ("/tmp", "/dev/shm") for path in host.inside(place).iterdir()]
    return [path for path in paths if path.lstat().st_uid == UID]


def read_until(process, text):
    """The output of a running command up to the line that has `text`."""
    seen = ""
    while text not in seen:
        line = process.stdout.readline()
        assert line, f"it ended without {text!r}:\n{seen}"
        seen += line
    return seen
