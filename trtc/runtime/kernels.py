"""One small kernel, which copies tensors, converts their type and checks their range. The driver compiles its PTX."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtc.runtime.cuda import Buffer, Stream
from trtc.runtime.device_array import DeviceArray
from trtc.runtime.manifest import Tensor

_NAN, _INFINITIES = 1, 2  # what a check lets pass besides its range

_FLOATS = {"float16": "f16", "float32": "f32"}
_INTEGERS = {"int8": "s8", "uint8": "u8", "int16": "s16", "uint16": "u16", "int32": "s32", "int64": "s64"}
_THREADS = 256
_ENTRY, _MOST_ENTRIES = 64, 62  # bytes; a kernel's parameters take at most 4 KiB

# A row of blocks serves one entry of the table, and a thread one element.
# Element i goes to i / row * pitch + i % row + at * step.
_PTX = """
.version 6.0
.target sm_53
.address_size 64
.visible .entry move(.param .align 8 .b8 table[{table}], .param .u32 at)
{{
.reg .pred %p, %q;
.reg .b16 %h;
.reg .b32 %i, %a, %b, %c, %d;
.reg .b64 %entry, %address, %offset;
.reg .{wide} %x, %limit;
mov.u32 %a, %ctaid.y;
mul.wide.u32 %offset, %a, 64;
mov.u64 %entry, table;
add.u64 %entry, %entry, %offset;
mov.u32 %a, %ctaid.x;
mov.u32 %b, %tid.x;
mad.lo.u32 %i, %a, 256, %b;
ld.param.u32 %a, [%entry+40];
setp.ge.u32 %p, %i, %a;
@%p ret;
ld.param.u64 %address, [%entry+0];
mul.wide.u32 %offset, %i, {source_size};
add.u64 %address, %address, %offset;
{load}
ld.param.u32 %a, [%entry+44];
div.u32 %b, %i, %a;
rem.u32 %c, %i, %a;
ld.param.u32 %a, [%entry+48];
mad.lo.u32 %c, %b, %a, %c;
ld.param.u32 %a, [%entry+52];
ld.param.u32 %b, [at];
mad.lo.u32 %c, %b, %a, %c;
ld.param.u64 %address, [%entry+8];
setp.ne.u64 %p, %address, 0;
mul.wide.u32 %offset, %c, {target_size};
add.u64 %address, %address, %offset;
{store}
ld.param.u64 %address, [%entry+16];
setp.eq.u64 %p, %address, 0;
@%p ret;
ld.param.{wide} %limit, [%entry+24];
setp.ge.{wide} %p, %x, %limit;
ld.param.{wide} %limit, [%entry+32];
setp.le.{wide} %q, %x, %limit;
and.pred %p, %p, %q;
@%p ret;
{spare}
mov.u32 %d, 1;
st.global.u32 [%address], %d;
ret;
}}
"""
_SPARE = """ld.param.u32 %a, [%entry+56];
and.b32 %b, %a, 1;
setp.ne.u32 %p, %b, 0;
testp.notanumber.f32 %q, %x;
and.pred %p, %p, %q;
@%p ret;
and.b32 %b, %a, 2;
setp.ne.u32 %p, %b, 0;
testp.infinite.f32 %q, %x;
and.pred %p, %p, %q;
@%p ret;"""


class Check(NamedTuple):
    """An element outside `lo` to `hi` raises the alarm of this number."""

    alarm: int
    lo: float
    hi: float
    spares: int = 0


class Move(NamedTuple):
    """With an `axis`, the source becomes a part of the target, from the position that the launch gives."""

    source: DeviceArray
    target: DeviceArray | None
    check: Check | None = None
    axis: int | None = None


def suits_kernel(declared: Tensor) -> bool:
    """Whether all that must be checked of its elements can be checked on the device."""
    if declared.values or declared.poles or declared.dtype == "float64":
        return False
    return not declared.range or (not declared.range.smallest and declared.dtype in {**_FLOATS, **_INTEGERS})


def input_check(alarm: int, declared: Tensor, source: np.dtype[Any], target: np.dtype[Any]) -> Check | None:
    """Of its range, and that it fits a narrower integer."""
    allowed = declared.range
    check = Check(alarm, allowed.min, allowed.max, _NAN | _INFINITIES * bool(allowed.infinite)) if allowed else None
    if target.kind in "iu" and not np.can_cast(source, target):
        lo, hi = np.iinfo(target).min, np.iinfo(target).max
        return Check(alarm, max(lo, check.lo), min(hi, check.hi)) if check else Check(alarm, lo, hi)
    return check


def output_check(alarm: int, declared: Tensor) -> Check | None:
    if (allowed := declared.range) is None:
        return None
    return Check(alarm, -math.inf, math.inf) if allowed.infinite else Check(alarm, allowed.min, allowed.max)


@functools.lru_cache(None)
def can_convert(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """An unsigned integer that travels as the bits of a signed one is left to the host."""
    names, is_cast_of_bits = {source.name, target.name}, source.itemsize == target.itemsize
    return source == target or (not is_cast_of_bits and (names <= _FLOATS.keys() or names <= _INTEGERS.keys()))


@functools.lru_cache(None)
def ptx(source: np.dtype[Any], target: np.dtype[Any], entries: int) -> str:
    read, written = ({**_FLOATS, **_INTEGERS}.get(each.name, f"u{8 * each.itemsize}") for each in (source, target))
    is_float = source.name in _FLOATS
    return _PTX.format(
        table=entries * _ENTRY,
        wide="f32" if is_float else "s64",
        source_size=source.itemsize,
        target_size=target.itemsize,
        load="ld.global.b16 %h, [%address];\ncvt.f32.f16 %x, %h;"
        if read == "f16"
        else f"ld.global.{read} %x, [%address];",
        store="cvt.rn.f16.f32 %h, %x;\n@%p st.global.b16 [%address], %h;"
        if written == "f16"
        else f"@%p st.global.{written} [%address], %x;",
        spare=_SPARE if is_float else "",
    )


class Mover:
    """`alarms` are words in mapped memory, so the host reads them with no copy."""

    def __init__(self, stream: Stream, alarms: int) -> None:
        self._stream, self._buffer = stream, Buffer(stream.cuda, 4 * alarms, is_mapped=True)
        self.alarms = np.ndarray(alarms, np.uint32, self._buffer.host_bytes)
        self.alarms[:] = 0
        with stream.cuda:
            self._first_alarm = self._buffer.device

    def prepare(self, moves: Iterable[Move]) -> Callable[[int], None]:
        """A function that queues the moves, given the position along their axes."""
        groups = defaultdict(list)
        for each in moves:
            if each.source.size:
                groups[each.source.dtype, (each.target or each.source).dtype].append(each)
        launches = [
            self._launch(*dtypes, group[start : start + _MOST_ENTRIES])
            for dtypes, group in groups.items()
            for start in range(0, len(group), _MOST_ENTRIES)
        ]

        def launch_all(at: int) -> None:
            for launch in launches:
                launch(at)

        return launch_all

    def _launch(self, source: np.dtype[Any], target: np.dtype[Any], moves: Sequence[Move]) -> Callable[[int], None]:
        stream, entries = self._stream, 2 if len(moves) <= 2 else _MOST_ENTRIES
        kernel, position = stream.cuda.kernel(ptx(source, target, entries), "move"), ctypes.c_uint32()
        table = ctypes.create_string_buffer(b"".join(map(self._entry, moves)), entries * _ENTRY)
        parameters = (ctypes.c_void_p * 2)(ctypes.addressof(table), ctypes.addressof(position))
        grid = -(-max(each.source.size for each in moves) // _THREADS), len(moves), 1

        def launch(at: int, kept: object = table) -> None:
            position.value = at
            stream.cuda.call("cuLaunchKernel", kernel, *grid, _THREADS, 1, 1, 0, stream.handle, parameters, None)

        return launch

    def _entry(self, move: Move) -> bytes:
        source, target, check, axis = move
        row, pitch, step = source.size, 0, 0
        if target and axis is not None:
            step = math.prod(source.shape[axis + 1 :])
            row, pitch = step * source.shape[axis], step * target.shape[axis]
        addresses = source.address, target.address if target else 0, self._first_alarm + 4 * check.alarm if check else 0
        limits = _limits(source.dtype, check.lo, check.hi) if check else b""
        return struct.pack(
            "<3Q16s5I4x", *addresses, limits, source.size, row, pitch, step, check.spares if check else 0
        )


@functools.lru_cache(None)
def _limits(dtype: np.dtype[Any], lo: float, hi: float) -> bytes:
    """In the type that the kernel compares in, rounded inwards."""
    if dtype.name not in _FLOATS:
        return struct.pack("<2q", math.ceil(max(lo, -(2**63))), math.floor(min(hi, 2**63 - 1)))
    with np.errstate(over="ignore"):
        low, high = np.float32(lo), np.float32(hi)
    low = np.nextafter(low, np.float32(np.inf)) if float(low) < lo else low
    high = np.nextafter(high, np.float32(-np.inf)) if float(high) > hi else high
    return struct.pack("<f4xf4x", low, high)
