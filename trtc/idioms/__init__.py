"""Pieces of graph that passes and converters build from. Nothing here is a rule."""
