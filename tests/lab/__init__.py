"""Test hosts on this one machine: namespaces with a real sshd each, and no route out."""

from .cluster import Lab, missing_requirement
from .host import Host
from .waiting import wait_until

__all__ = ["Host", "Lab", "missing_requirement", "wait_until"]
