"""trtc"""
