"""The program being compiled, and the machinery that changes it."""
