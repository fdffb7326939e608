"""Boxes, layouts and the planner: pure data, with no torch and no I/O."""

from shardwise.layout.box import Box
from shardwise.layout.directory import Directory, Kind
from shardwise.layout.pieces import Holding, Layout, Piece
from shardwise.layout.planner import Copy, plan

__all__ = ["Box", "Copy", "Directory", "Holding", "Kind", "Layout", "Piece", "plan"]
