"""`trtc.compile` and `trtc.check`: every step, in order."""
