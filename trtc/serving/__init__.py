"""From a compiled folder to other tools: Triton, DeepStream and trtexec."""
