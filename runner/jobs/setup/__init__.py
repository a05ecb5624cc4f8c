"""Builds the same training environment on every node."""

from .execute import Result, set_up
from .plan import Options, Plan, describe, intention, make_plan

__all__ = ["Options", "Plan", "Result", "describe", "intention", "make_plan", "set_up"]
