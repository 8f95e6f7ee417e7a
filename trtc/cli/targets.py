"""`trtc targets`."""

from __future__ import annotations

import argparse

from trtc.cli.output import columns, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def main(args: argparse.Namespace) -> int:
    from trtc.targets import DEVICES
    from trtc.targets.installed import installed_releases

    rows = [("target", "device", "TensorRT", "opset")]
    for target in DEVICES.values():
        releases = ", ".join(str(release).removeprefix("TensorRT").strip(" -") for release in target.releases)
        rows.append((target.name, target.description, releases, str(target.opset)))
    rows.append(("trt-X.Y", "one release, from 7.1 on", "", ""))
    rows.append(("native", f"the installed one: {next(iter(installed_releases()), 'none')}", "", ""))
    say("\n".join(columns(rows)))
    return 0
