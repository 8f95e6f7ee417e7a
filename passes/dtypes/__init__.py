"""Element types that a target lacks, and quantization."""
