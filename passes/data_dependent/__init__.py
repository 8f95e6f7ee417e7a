"""Shapes that depend on data: masks, NMS, NonZero, Unique, and cuts into stages."""
