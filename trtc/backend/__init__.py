"""What a compiled program is written out as."""
