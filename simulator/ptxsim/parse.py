"""PTX text to lists of instructions."""

import functools
import re
from dataclasses import dataclass, field

import numpy as np

Operand = str | list[str]


@dataclass
class Instruction:
    text: str
    guard: str | None  # the predicate of `@p` or `@!p`
    name: str
    mods: list[str]  # what follows the name: ["global", "v4", "b32"] in `ld.global.v4.b32`
    args: list[Operand]


@dataclass
class Function:
    params: list[str]
    code: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    branch_targets: dict[str, list[str]] = field(default_factory=dict)
    # Register name, without its number for a numbered family, to width in bits.
    widths: dict[str, int] = field(default_factory=dict)
    local_bytes: int = 0


@dataclass
class Module:
    entry: Function
    functions: dict[str, Function]
    tables: dict[str, np.ndarray]
    threads: int

    @functools.cached_property
    def has_atomics(self) -> bool:
        return any(i.name in ("atom", "red") for function in self.functions.values() for i in function.code)


_HEADER = re.compile(r"\.(entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)\s*\(([^)]*)\)([^;{]*)\{")
_TABLE = re.compile(r"\.global \.align \d+ \.b8 ([\w$]+)\[(\d+)\] = \{([^}]*)\}")
_STATEMENT = re.compile(r"[\s{}]*(?:([\w$]+):(?!:)|([^;]+);)")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,\s]+")


def parse(ptx: str) -> Module:
    text = re.sub(r"//.*|^\s*\.(?:loc|file)\s.*", "", ptx.split("\t.section")[0], flags=re.M)
    functions, entry, threads = {}, "", 0
    headers = list(_HEADER.finditer(text))
    for header, end in zip(headers, [h.start() for h in headers[1:]] + [len(text)], strict=True):
        params = [p.split()[-1] for p in header[3].split(",") if p.strip()]
        functions[header[2]] = _parse_body(Function(params), text[header.end() : end])
        if header[1] == "entry":
            entry, threads = header[2], int(re.findall(r"ntid\s+(\d+)", header[4])[0])
    tables = {}
    for name, size, values in _TABLE.findall(text):
        data = [int(v) for v in values.split(",")]
        tables[name] = np.array(data + [0] * (int(size) - len(data)), np.uint8)
    return Module(functions[entry], functions, tables, threads)


def _parse_body(function: Function, body: str) -> Function:
    at = 0
    while match := _STATEMENT.match(body, at):
        at = match.end()
        if match[1]:
            function.labels[match[1]] = len(function.code)
            continue
        text = " ".join(match[2].split())
        if declared := re.match(r"\.reg ?\.(\w+) (.*)", text):
            bits = 1 if declared[1] == "pred" else int(re.findall(r"\d+", declared[1])[0])
            for name in declared[2].split(","):
                function.widths[name.strip().split("<")[0]] = bits * (2 if "x2" in declared[1] else 1)
        elif declared := re.match(r"\.local .*\[(\d+)\]", text):
            function.local_bytes = int(declared[1])
        elif text.startswith(".branchtargets"):
            function.branch_targets[next(reversed(function.labels))] = text.replace(",", " ").split()[1:]
        elif not text.startswith("."):
            function.code.append(_parse_instruction(text))
    return function


def _parse_instruction(text: str) -> Instruction:
    guard, opcode, rest = re.findall(r"^(?:@(\S+) )?(\S+) ?(.*)", text)[0]
    name, *mods = (part.split("::")[0] for part in opcode.split("."))
    args: list[Operand] = []
    for operand in _OPERAND.findall(rest):
        if operand[0] in "{(":
            args.append([part.strip() for part in operand[1:-1].split(",")])
        else:
            args.append(operand.replace(" ", ""))
    return Instruction(text, guard or None, name, mods, args)
