"""Running a model on the host as the reference for another: generated inputs, and repeatable outputs."""
