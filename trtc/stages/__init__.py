"""Cutting a program into networks that run one after another, where a size depends on data."""
