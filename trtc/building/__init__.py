"""`trtc build`: engines that are checked against the original's answers, repaired if they are wrong, and tuned."""
