"""`--precision fp16`: which nodes are narrowed, the casts that narrow them, and the check of the result."""
