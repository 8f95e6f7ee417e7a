"""Evidence that the answers are unchanged."""
