"""Pieces of graph that passes build from. Nothing here is a rule: each function takes a builder and gives values."""
