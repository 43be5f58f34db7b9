"""Placement, pools and leases, for schedulers that embed gpuhal."""

from gpuhal.scheduling.placement import Placement, pair_score, place
from gpuhal.scheduling.request import Need, Request, Unsatisfiable

__all__ = ["Need", "Placement", "Request", "Unsatisfiable", "pair_score", "place"]
