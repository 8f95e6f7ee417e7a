"""numpy kernels by operator. Each takes a node's operands in order and its attributes by name."""

from trtc.reference.kernels import aten, layers, microsoft, point_clouds, sampling, suppression
from trtc.reference.kernels.table import KERNELS, ONLY_IF

__all__ = ["KERNELS", "ONLY_IF", "aten", "layers", "microsoft", "point_clouds", "sampling", "suppression"]
