"""`--deepstream`, as far as `nvinfer` goes."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trtc.errors import TrtcError

if TYPE_CHECKING:
    import onnx_ir as ir


def configure_nvinfer(args: argparse.Namespace, folder: Path, stages: Sequence[ir.Model] = ()) -> list[str]:
    """Lines for the summary. With `--triton`, a model that only nvinferserver can run is no error."""
    if not args.deepstream:
        return []
    from trtc.serving.nvinfer import write_nvinfer

    try:
        written = write_nvinfer(folder, stages)
    except TrtcError as error:
        if args.triton is None:
            raise
        return [f"not configured: {str(error).splitlines()[0].replace('--deepstream: ', '', 1)}"]
    return [f"{written.path}: batches of up to {written.batch}, with the outputs as tensor metadata", *written.notes]
