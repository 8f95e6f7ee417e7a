"""Benchmarks, and checks against real TensorRT builders."""
