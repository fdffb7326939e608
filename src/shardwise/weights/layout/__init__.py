"""Boxes, layouts and the planner: pure data, with no torch and no I/O."""

from shardwise.weights.layout.box import Box
from shardwise.weights.layout.directory import Directory, Kind
from shardwise.weights.layout.pieces import Holding, Layout, Piece
from shardwise.weights.layout.planner import Copy, plan

__all__ = ["Box", "Copy", "Directory", "Holding", "Kind", "Layout", "Piece", "plan"]
