"""How far outputs are from the original's, and how far they may be. Choosing fp16 and checking an engine both ask."""
