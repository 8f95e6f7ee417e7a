"""Shape arithmetic, slices, broadcasts and ranks."""
