"""Evidence that the outputs are unchanged."""
