"""`trtc.pyz`: the part of trtc that needs numpy alone, in one file that Python 3.8 runs and imports."""

HAS_COMPILER = True  # false in the archive
