"""`trtc profile`: what an engine costs, in all and layer by layer."""
