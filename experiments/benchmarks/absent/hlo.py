"""Reads kernels, memory traffic, cycles and collectives from the text of an optimized program."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}$", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.M)
_NAME = re.compile(r"%[\w.-]+(?:#\d+)?")  # `%name#1` is the second array of a tuple
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\](\{.*?\})?")
_COLLECTIVE = re.compile(
    r"(all-reduce|all-gather|all-to-all|reduce-scatter|collective-\w+)(-start)?"
)
_SCRATCH = re.compile(r", [su]8\[\d+\]")  # the last result of a call to cuBLAS or cuDNN
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_ELEMENTWISE = {"convert", "bitcast", "add", "subtract", "multiply", "reduce-precision"}
_SLICES = {"slice", "dynamic-slice"}
_UPDATE = "dynamic-update-slice"  # in place: a `scan` stacks its results with it
_ON_CHIP = "S("  # in a TPU's layouts


class Instruction(NamedTuple):
    name: str
    type: str
    op: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)


class Kernel(NamedTuple):
    name: str
    bytes: float  # read from and written to main memory
    cycles: int  # the TPU compiler's estimate


class Program:
    def __init__(self, text: str) -> None:
        self._computations = {
            name: [Instruction(*found) for found in _INSTRUCTION.findall(body)]
            for name, body in _COMPUTATION.findall(text)
        }

    def collectives(self) -> int:
        every = (each for body in self._computations.values() for each in body)
        return sum(bool(_COLLECTIVE.fullmatch(each.op)) for each in every)

    def kernels(self, computation: str = "ENTRY") -> Iterator[Kernel]:
        """Each kernel that runs, so those of a loop come once for each trip."""
        body = _synchronous(self._computations[computation])
        types = {}
        for each in body:
            types[each.name] = each.type
            for position, array in enumerate(_ARRAY.finditer(each.type)):
                types[f"{each.name}#{position}"] = array[0]
        for each in body:
            if each.op == "conditional":
                raise ValueError(f"What a conditional costs depends on the data: {each.name}.")
            if each.op == "while":
                yield from list(self.kernels(_callee(each))) * _trip_count(each)
            elif each.op == "call":
                yield from self.kernels(_callee(each))
            elif not _is_free(each):
                cycles = re.findall(r'"estimated_cycles":"(\d+)"', each.attributes)
                yield Kernel(each.name, self._moved(each, types), sum(map(int, cycles)))

    def _moved(self, kernel: Instruction, types: dict[str, str]) -> float:
        if kernel.op.endswith("-done"):  # a collective, or a copy to or from on-chip memory
            return _bytes(kernel.type, on_chip=True)
        written = _bytes(
            _SCRATCH.sub("", kernel.type) if kernel.op == "custom-call" else kernel.type
        )
        if kernel.op in _SLICES:
            return 2 * written
        if kernel.op == _UPDATE:
            return 2 * _bytes(types[kernel.operands[1]])
        reads: list[float] = [_bytes(types[name]) for name in kernel.operands]
        if kernel.op == "fusion":
            body = self._computations[_callee(kernel)]
            for each in body:
                if each.op == "parameter":
                    reads[int(each.arguments)] *= _share_read(each, body)
            written -= _left_in_place(body)
        most: dict[str, float] = {}  # an array that a kernel takes twice is fetched once
        for name, read in zip(kernel.operands, reads, strict=True):
            most[name] = max(read, most.get(name, 0))
        return written + sum(most.values())


def _synchronous(body: list[Instruction]) -> list[Instruction]:
    """The instructions, with each fusion that runs beside others as an ordinary one."""
    starts = {each.name: each for each in body if each.op == "fusion-start"}
    found = []
    for each in body:
        if each.op == "fusion-done":
            each = starts[each.operands[0]]._replace(name=each.name, type=each.type, op="fusion")
        found.append(each)
    return found


def _is_free(each: Instruction) -> bool:
    return each.op in _FREE or each.op.endswith("-start") or "ConcatBitcast" in each.attributes


def _callee(each: Instruction) -> str:
    return re.findall(r"(?:calls|to_apply|body)=(%[\w.-]+)", each.attributes)[0]


def _trip_count(loop: Instruction) -> int:
    found = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes)
    if not found:
        raise ValueError(f"How long a while loop runs depends on the data: {loop.name}.")
    return int(found[1])


def _left_in_place(body: list[Instruction]) -> int:
    """The bytes of a fusion's results that it does not write, as it updates only a slice."""
    by_name = {each.name: each for each in body}

    def unwritten(result: Instruction) -> int:
        if result.op in ("tuple", "bitcast"):
            return sum(unwritten(by_name[name]) for name in result.operands)
        if result.op == _UPDATE:
            return _bytes(result.type) - _bytes(by_name[result.operands[1]].type)
        return 0

    return unwritten(body[-1])


def _bytes(types: str, on_chip: bool = False) -> int:
    return sum(
        int(bits or 8) * _elements(shape) // 8
        for bits, shape, layout in _ARRAY.findall(types)
        if on_chip or _ON_CHIP not in layout
    )


def _elements(shape: str) -> int:
    return math.prod(int(size) for size in shape.split(",") if size)


def _share_read(value: Instruction, body: list[Instruction]) -> float:
    """The part of a value inside a fusion that is used: under 1 where it only feeds slices."""

    def count(each: Instruction) -> int:
        return _elements(_ARRAY.findall(each.type)[0][1])

    def parts(value: Instruction) -> dict[str, float]:
        found: dict[str, float] = {}
        for user in (each for each in body if value.name in each.operands):
            if user.op in _ELEMENTWISE:
                found |= parts(user)
            elif user.op in _SLICES and user.operands[0] == value.name:
                found[user.name] = count(user) / count(value)
            elif user.op == _UPDATE and user.operands[0] == value.name:
                found[user.name] = 0
            else:
                found[user.name] = 1
        return found or {value.name: 1}

    return min(sum(parts(value).values()), 1)
