"""Writing files and folders whole, and never over what trtc did not write."""
