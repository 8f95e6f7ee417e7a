"""`--state`: outputs that feed the next call, and caches of fixed capacity."""
