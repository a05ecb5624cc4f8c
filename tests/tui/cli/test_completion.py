"""Tab completion in a real bash."""

import os
import subprocess
import sysconfig

SESSION = """
rankdeck --install-completion >/dev/null
source ~/.bashrc
tab() { COMP_WORDS=(rankdeck "$@"); COMP_CWORD=$#; _rankdeck_completion rankdeck; echo "${COMPREPLY[*]}"; }
tab se
tab setup --whe
tab setup --nodes attic,
tab run fi
"""


def test_commands_flags_nodes_and_jobs(tmp_path):
    (tmp_path / "cluster.toml").write_text('[nodes.attic]\n[nodes.laptop]\n[jobs.finetune]\ncommand = "a.py"\n')
    env = {**os.environ, "HOME": str(tmp_path), "PATH": f"{sysconfig.get_path('scripts')}:{os.defpath}"}
    done = subprocess.run(["bash"], input=SESSION, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["setup", "--wheels", "attic,laptop", "finetune"], done.stderr
