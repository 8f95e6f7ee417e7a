"""Decompositions of single operators."""
