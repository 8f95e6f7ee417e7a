"""Pieces of graph that rules, passes and converters build from. Nothing here is a rule."""
