"""Rewrites written in Python, one a file."""
