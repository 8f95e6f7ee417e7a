"""Enforcing what a compiled model takes for granted: by proof, by a range for an input, or by a flag in the network."""
