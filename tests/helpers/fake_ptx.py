"""An interpreter for PTX that has no branch, so that the runtime's own kernel runs here. All threads go in step."""

import ctypes
import operator
import re

import numpy as np

_KINDS = {"u": "uint", "s": "int", "f": "float", "b": "uint"}
_OPERATIONS = {"add": operator.add, "mul": operator.mul, "div": operator.floordiv, "rem": operator.mod}
_OPERATIONS |= {"and": operator.and_, "mad": lambda a, b, c: a * b + c, "mov": lambda a: a}
_TESTS = {"notanumber": np.isnan, "infinite": np.isinf}


def launch(text, grid, threads, parameters, bytes_at):
    """A function that runs the kernel. Its parameters are copied now."""
    symbols, space = {}, b""
    for index, (bits, name, count) in enumerate(
        re.findall(r"\.param (?:\.align \d+ )?\.\w(\d+) (\w+)(?:\[(\d+)\])?", text)
    ):
        symbols[name] = len(space)
        space += ctypes.string_at(parameters[index], int(bits) // 8 * int(count or 1))
    assert len(space) <= 4096
    lines = [each.strip() for each in text[text.index("{") + 1 : text.rindex("}")].split(";")]
    lines = [each for each in lines if each and not each.startswith(".reg")]

    def run():
        block, thread = np.divmod(np.arange(grid[0] * threads), threads)
        for row in range(grid[1]):
            registers = {"%ctaid.x": block, "%tid.x": thread, "%ctaid.y": np.full_like(block, row)}
            _run(lines, registers, symbols, np.frombuffer(space, np.uint8), bytes_at)

    return run


def _run(lines, registers, symbols, parameters, bytes_at):
    def value(word):
        count = len(registers["%tid.x"])
        return registers[word] if word in registers else np.full(count, symbols[word] if word in symbols else int(word))

    def places(operand, dtype, is_parameter, active):
        base, _, offset = operand.strip("[]").partition("+")
        addresses = (value(base).astype(np.int64) + int(offset or 0))[active]
        assert not (addresses % dtype.itemsize).any(), "a misaligned address"
        start = 0 if is_parameter else int(addresses.min())
        memory = parameters if is_parameter else bytes_at(start)
        return memory[: memory.size // dtype.itemsize * dtype.itemsize].view(dtype), (
            addresses - start
        ) // dtype.itemsize

    for line in lines:
        guard, opcode, rest = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", line).groups()
        (name, *suffixes), operands = opcode.split("."), rest.split(", ")
        active = registers[guard] if guard else np.ones(len(registers["%tid.x"]), bool)
        if name == "ret":
            if active.all():
                return
            registers = {key: each[~active] for key, each in registers.items()}
            continue
        dtype = np.dtype(bool if suffixes[-1] == "pred" else _KINDS[suffixes[-1][0]] + suffixes[-1][1:])
        if name == "st":
            if active.any():
                memory, at = places(operands[0], dtype, False, active)
                memory[at] = value(operands[1])[active].astype(dtype)
            continue
        assert not guard
        if name == "ld":
            memory, at = places(operands[1], dtype, suffixes[0] == "param", active)
            result = memory[at]
        elif name == "cvt":
            given = value(operands[1])
            with np.errstate(over="ignore"):
                result = given.view(dtype).astype("f4") if dtype == "f2" else given.astype("f2").view("u2")
        elif name == "testp":
            result = _TESTS[suffixes[0]](value(operands[1]))
        else:
            given = [value(each).astype(dtype).astype("u8" if "wide" in suffixes else dtype) for each in operands[1:]]
            result = (getattr(operator, suffixes[0]) if name == "setp" else _OPERATIONS[name])(*given)
        registers[operands[0]] = result
