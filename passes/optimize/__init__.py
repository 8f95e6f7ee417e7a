"""Rewrites that only make an engine faster."""
