"""`trtc build`: engines that are checked against the original's outputs, repaired if they are wrong, and tuned."""
