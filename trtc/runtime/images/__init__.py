"""Images as a model takes them: the description that `--image` gives, and reading and preparing files by it."""
