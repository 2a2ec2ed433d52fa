"""Graphs, their matchings, and the schedules that say who talks at each step. No torch, no MPI."""

from decentsgd.graph_manager.building import build_schedule, restore_schedule
from decentsgd.graph_manager.graphs import load_graph, relabelled
from decentsgd.graph_manager.matchings import decompose
from decentsgd.graph_manager.rounds import Round
from decentsgd.graph_manager.schedule import Schedule

__all__ = [
    "Round",
    "Schedule",
    "build_schedule",
    "decompose",
    "load_graph",
    "relabelled",
    "restore_schedule",
]
