from trtc.cli.startup import run

run()
