"""The `.pat` rule language."""
