"""INT8: where Q/DQ go, their scales, and which layers the accuracy budget allows."""
