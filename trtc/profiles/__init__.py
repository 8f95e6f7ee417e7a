"""Optimization profiles: the sizes that each dynamic input may take."""
