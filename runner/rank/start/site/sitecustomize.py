"""The Pythons that a rank starts import this, where program.py or own_code.py has put this folder on their path.

That may be any Python on the node, so this file keeps to old syntax. The `sitecustomize` that it hides still runs.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError:
    pass
finally:
    sys.modules.setdefault("sitecustomize", _this)

if "RANKDECK_FOLDER" in os.environ and sys.hexversion >= 0x030A0000:
    from rankdeck.runner.rank.start.own_code import install_in_child

    install_in_child()

if "RANKDECK_PROGRAM" in os.environ and sys.hexversion >= 0x030A0000:
    from rankdeck.runner.rank.start.program import watch

    watch()
