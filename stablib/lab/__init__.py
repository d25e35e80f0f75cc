"""What a notebook works with: its parameters, its runs' tables and its claims."""

from stablib.lab.claims import per_seed, whole_settings
from stablib.lab.session import Lab, open_lab
from stablib.lab.tables import PUBLISHED

__all__ = ["PUBLISHED", "Lab", "open_lab", "per_seed", "whole_settings"]
