"""`trtc targets`."""

from __future__ import annotations

import argparse

from trtc.cli.output import columns, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--operators", action="store_true", help="print what becomes of each operator, in Markdown")


def main(args: argparse.Namespace) -> int:
    if args.operators:
        from trtc.pipeline.operator_table import operator_table

        say(operator_table())
        return 0

    from trtc.runtime.devices import installed_releases
    from trtc.targets import DEVICES

    rows = [("target", "device", "TensorRT", "opset")]
    for target in DEVICES.values():
        releases = ", ".join(str(release).removeprefix("TensorRT").strip(" -") for release in target.releases)
        rows.append((target.name, target.description, releases, str(target.opset)))
    rows.append(("trt-X.Y", "one release, from 7.1 on", "", ""))
    rows.append(("native", f"the installed one: {next(iter(installed_releases()), 'none')}", "", ""))
    say("\n".join(columns(rows)))
    return 0
