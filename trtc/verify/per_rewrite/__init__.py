"""Checking each rewrite where it fires, as Alive2 does."""
