"""cluster.toml, read into frozen dataclasses."""

from .load import FILE_NAME, find_config, load_config, parse_config
from .model import Config, Job, Node, is_secret

__all__ = ["FILE_NAME", "Config", "Job", "Node", "find_config", "is_secret", "load_config", "parse_config"]
