"""Builds the same training environment on every node."""

from .execute import Result, set_up
from .plan import SetupOptions, SetupPlan, describe, intention, make_plan

__all__ = ["Result", "SetupOptions", "SetupPlan", "describe", "intention", "make_plan", "set_up"]
