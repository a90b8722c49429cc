"""Reads a kernel's resources and its main loop from NVIDIA's tools, and counts bank conflicts."""

import operator
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

WARP, BANKS = 32, 32


@dataclass(frozen=True)
class Assembled:
    registers: int
    spilled_bytes: int
    instructions: list[str]
    loops: list[list[str]]
    """The instructions from each label to the last branch back to it."""

    @property
    def main_loop(self):
        """The shortest of the loops with the most tensor-core instructions, if any has one."""
        found = [loop for loop in self.loops if products(loop)]
        return max(found, key=lambda loop: (products(loop), -len(loop)), default=None)

    @property
    def widest_load(self):
        """The most bytes that a thread takes from global memory with one instruction."""
        loads = [x.split()[0] for x in self.instructions if x.startswith("LDG")]
        bits = (re.search(r"\.[US]?(8|16|64|128)\b", x) for x in loads if "DEPBAR" not in x)
        return max((int(found[1]) // 8 if found else 4 for found in bits), default=0)


def products(instructions):
    return sum(x.startswith(("HMMA", "IMMA")) for x in instructions)


def assemble(ptx, architecture, nvdisasm):
    """Each kernel of the PTX, by name. ptxas comes from its wheel, or else from a CUDA toolkit."""
    wheels = (str(Path(folder, "nvidia", "cu13", "bin")) for folder in sys.path)
    ptxas = shutil.which("ptxas", path=os.pathsep.join([*wheels, os.environ["PATH"]]))
    with tempfile.TemporaryDirectory() as folder:
        cubin = str(Path(folder, "kernels.cubin"))
        command = [ptxas, "-v", f"-arch={architecture}", "-o", cubin, "-"]
        report = subprocess.run(command, input=ptx, capture_output=True, text=True, check=True)
        sass = subprocess.run([nvdisasm, "-c", cubin], capture_output=True, text=True, check=True)
    code = dict(re.findall(r"(?ms)^\.text\.(\w+):(.*?)(?=^//-----|\Z)", sass.stdout))
    usage = r"(?s)entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    return {
        name: Assembled(int(registers), int(spilled), *_instructions_and_loops(code[name]))
        for name, spilled, registers in re.findall(usage, report.stderr)
    }


def _instructions_and_loops(sass):
    instructions, labels, loops = [], {}, {}
    for line in sass.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(instructions)
        elif found := re.match(r"\s+/\*\w+\*/\s+(?:@!?\w+\s+)?(.*?)\s*;", line):
            instructions.append(found[1])
            branch = re.match(r"BRA\b.*\((\.L_\w+)\)", found[1])
            if branch and branch[1] in labels:
                loops[branch[1]] = instructions[labels[branch[1]] :]
    return instructions, list(loops.values())


def entries(ptx):
    """The text of each kernel, by name."""
    return dict(re.findall(r"(?s)\.entry (\w+)(.*?)(?=\.entry |\Z)", ptx))


_ARITHMETIC = {
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "cvta": lambda a: a,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: a // np.maximum(b, 1),
    "rem": lambda a, b: a % np.maximum(b, 1),
    "neg": operator.neg,
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "min": np.minimum,
    "max": np.maximum,
    "selp": lambda a, b, chosen: np.where(chosen, a, b),
    "bfi": lambda a, b, start, count: b ^ (b ^ a << start) & (1 << count) - 1 << start,
    "bfe": lambda a, start, count: a >> start & (1 << count) - 1,
}
_ORDERS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}


def bank_conflicts(entry, size):
    """The most turns that one access to shared memory takes, where 1 is free of conflicts.

    This is computed. It follows the integer arithmetic of the PTX for the first warp of the first
    block, with `size` for every parameter, and runs each loop once. It gives None if an address
    depends on what it does not follow, and 0 for a kernel that has no such access.
    """
    pattern = r"(?m)^[\s{]*(?:(\$\w+):|(?:@(!?)(%\w+)\s+)?([a-z][\w.:]*)\s*([^;]*);)"
    statements = re.findall(pattern, re.sub(r"//.*", "", entry))
    labels = {statement[0]: n for n, statement in enumerate(statements)}
    known = {"%tid.x": np.arange(WARP)}
    worst, visited, pending = 0, set(), [0]
    while pending:
        if (at := pending.pop()) in visited or at == len(statements):
            continue
        visited.add(at)
        _, negated, predicate, name, text = statements[at]
        holds = known.get(predicate) if predicate else np.ones(WARP)
        active = np.ones(WARP, bool) if holds is None else (holds != 0) ^ bool(negated)
        if name.startswith(("bra", "ret")):
            target = labels.get(text.strip(), len(statements))
            pending += [target] if active.any() else []
            is_taken = holds is not None and active.all()
            pending += [] if is_taken and not (predicate and target in visited) else [at + 1]
            continue
        pending.append(at + 1)
        if ".shared" in name and (place := re.search(r"\[\s*([%\w]+)[\s+]*(-?\w*)\s*\]", text)):
            if (base := _value(place[1], known)) is None:
                return None
            addresses = base + int(place[2] or "0", 0)
            worst = max(worst, _turns(addresses, active, _access_bytes(name, text)))
        if name and not name.startswith(("st.", "cp.", "bar")):
            results = re.findall(r"%\w+", text.partition("}" if text[:1] == "{" else ",")[0])
            known |= dict.fromkeys(results, _result(name, text, known, size))
    return worst


def _value(operand, known):
    if re.fullmatch(r"-?(0x\w+|\d+)U?", operand):
        return np.full(WARP, int(operand.rstrip("U"), 0))
    is_zero = operand.startswith("%ctaid") or not operand.startswith("%")
    return np.zeros(WARP, int) if is_zero else known.get(operand)


def _result(name, text, known, size):
    """The value that an instruction gives each thread, or None if it is not followed."""
    if name.startswith("ld.param"):
        return np.full(WARP, size)
    op, *suffixes = name.split(".")
    operands = [_value(part.strip(), known) for part in text.split(",")[1:]]
    if any(x is None for x in operands) or re.search(r"\.b?f\d|[{]", name + text):
        return None
    if name.startswith("shfl.sync.idx"):
        return operands[0][operands[1] % WARP]
    if name.startswith("mul.hi"):
        return operands[0] * (operands[1] % 2**32) >> 32 if name.endswith("u32") else None
    if name == "not.pred":
        return (operands[0] == 0).astype(int)
    if op == "setp" and suffixes[0] in _ORDERS:
        return _ORDERS[suffixes[0]](*operands).astype(int)
    return _ARITHMETIC[op](*operands) if op in _ARITHMETIC else None


def _access_bytes(name, text):
    if name.startswith("ldmatrix"):
        return 16
    if name.startswith("cp."):
        return int(text.split(",")[2].strip(), 0)
    count, bits = re.search(r"(?:\.v(\d))?\.[a-z]+(\d+)$", name).groups()
    return int(count or 1) * int(bits) // 8


def _turns(addresses, active, size):
    """Threads are served 128 bytes at a time, and a bank gives one word in a turn."""
    together, worst = min(WARP, 4 * BANKS // size), 0
    for first in range(0, WARP, together):
        served = addresses[first : first + together][active[first : first + together]]
        words = {(int(start) + byte) // 4 for start in served for byte in range(size)}
        worst = max([worst, *Counter(word % BANKS for word in words).values()])
    return worst
