"""Checks what the compiler made of the GPU kernels, which needs no GPU.

Usage: machine_code.py DIRECTORY sm_75,sm_80,...
The directory holds the build's reduce.ptx, gate.ptx and their logs.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

TYPES = ["f16", "bf16", "f32", "f64", "i8", "u8", "i32", "u32", "i64", "u64"]
TYPES += ["f8e4m3", "f8e5m2"]
TYPES += [f"{dtype}_{way}_f32" for dtype in TYPES[:2] + TYPES[-2:] for way in ("to", "from")]
OPERATORS = ["sum", "prod", "min", "max", "avg", "weighted"]
KERNELS = ["copy", *(f"reduce_{dtype}_{op}" for dtype in TYPES for op in OPERATORS)]
KERNELS += [f"weighted_sum_{dtype}" for dtype in TYPES[:4]]
KERNELS += [f"{half}_wide_{dtype}" for dtype in TYPES[4:10] for half in ("sum_to", "mean_from")]

WIDE = r"\.global\S*\.(v4\.[bfsu]32|v2\.[bfsu]64|b128)\b"
FORBIDDEN = {
    r"\b(fma|mad)\.\S*f(16|32|64)\b": "fuses a multiplication and an addition",
    # Without a rounding mode, ptxas is free to fuse these.
    r"\b(add|sub|mul)\.f(16|32|64)\b": "leaves its rounding to ptxas",
    r"\.ftz\b": "flushes subnormals to zero",
    r"\.(approx|full)\b": "approximates",
    r"\bld\.global\S*\.nc\b": "reads through the read-only cache, though sources may be written",
    r"\.local\b": "uses local memory",
}

FORBIDDEN_IN_GATE = {
    r"\b(membar|fence(?!\.acq_rel\.sys;))\S*": "has a fence of another kind",
    r"\b(ld|st)\.(relaxed|acquire|release)\.(?!sys\.)\S+": "has an access of too narrow a scope",
    r"\b(ld|st)\.(volatile|global(?!\.cs\.)|[bfsuv]\d)\S*": "has an access of another kind",
}
STEPS = {
    "fence.acq_rel.sys": "F",
    "ld.acquire.sys.global.u64": "A",
    "ld.relaxed.sys.global.u32": "l",
    "ld.relaxed.sys.global.u64": "L",
    "st.relaxed.sys.global.u32": "s",
    "st.relaxed.sys.global.u64": "S",
    "atom.global.add": "a",
    "bar.sync": "|",
}
# Only steps with no branch between them are paired, since the compiler moves the blocks about.
PARTS = {
    "fences": "F",
    "fences before a look at a failure": "Fl",
    "fences before a block's count": "Fa",
    "acquires of a key": "A",
    "relaxed stores": "s|S",
}
# The fewest of each. A replay's beginning has two fences, an exchange two, and the end three.
GATE_PARTS = {
    "gate": (2 + 2, 2, 0, 1, 10),
    "collective": (2 + 3 * 2 + 3, 3 * 2 + 1, 1, 3, 30),
    "add_patterns": (0, 0, 0, 0, 1),
    "before_nccl": (3, 1, 0, 1, 1),
    "after_nccl": (6, 2, 1, 1, 1),
}
# The reductions of one type, and a copy each in stage, fetch_cells, combine and fetch_slices.
GATE_WIDE_LOOPS = 12 * len(OPERATORS) + 4


def sections(heading: str, text: str) -> Iterator[tuple[str, str]]:
    """Yields the one group of each heading, with the text up to the next heading."""
    parts = re.split(heading, text)
    return zip(parts[1::2], parts[2::2], strict=True)


def loops(body: str) -> Iterator[str]:
    """Yields the code from a label to each later branch to it."""
    for branch in re.finditer(r"\bbra(?:\.uni)?\s+(\S+);", body):
        start = body.find(f"{branch[1]}:", 0, branch.start())
        if start >= 0:
            yield body[start : branch.start()]


def count_wide_loops(body: str) -> int:
    return sum(bool(re.search("ld" + WIDE, x) and re.search("st" + WIDE, x)) for x in loops(body))


def forbidden_faults(kernel: str, body: str, forbidden: dict[str, str]) -> Iterator[str]:
    for pattern, fault in forbidden.items():
        if found := re.search(pattern, body):
            yield f"{kernel} {fault}: {found[0]}"


def reduce_faults(bodies: dict[str, str]) -> Iterator[str]:
    for kernel in KERNELS:
        body = bodies.get(kernel, "")
        # Only between nodes are the 8-bit floats and integers converted, element by element.
        if not count_wide_loops(body) and not re.match(r"reduce_f8\w+_f32_|\w+_wide_", kernel):
            yield f"{kernel} has no loop with 128-bit global loads and stores"
        yield from forbidden_faults(kernel, body, FORBIDDEN)


def steps_of(body: str) -> str:
    """The instructions that order memory or wait, each as its letter in STEPS."""
    found = re.findall(r"^\s*(?:@!?%\w+\s+)?([a-z][\w.]*)", body, re.M)
    return "".join(next((s for p, s in STEPS.items() if name.startswith(p)), "") for name in found)


def gate_faults(bodies: dict[str, str]) -> Iterator[str]:
    for kernel, body in bodies.items():
        yield from forbidden_faults(kernel, body, FORBIDDEN | FORBIDDEN_IN_GATE)
    for kernel, counts in GATE_PARTS.items():
        steps = steps_of(bodies.get(kernel, ""))
        for (part, pattern), least in zip(PARTS.items(), counts, strict=True):
            if (count := len(re.findall(pattern, steps))) < least:
                yield f"{kernel} has {count} {part}, and should have {least}"
    for kernel in ("gate", "collective"):
        if not any({"A", "l"} <= set(steps_of(loop)) for loop in loops(bodies.get(kernel, ""))):
            yield f"{kernel} has no loop that looks at both a key and the host"
    # Each reduction has its own. Loops around those have a barrier.
    pieces = bodies.get("collective", "").split("bar.sync")
    if (count := sum(map(count_wide_loops, pieces))) < GATE_WIDE_LOOPS:
        yield f"collective has {count} loops with 128-bit loads and stores, not {GATE_WIDE_LOOPS}"


def log_faults(log: str, kernels: Iterable[str], architectures: list[str]) -> Iterator[str]:
    reports = dict(sections(r"Compiling entry function ('\w+' for '\w+')", log))
    for kernel in kernels:
        for architecture in architectures:
            report = reports.get(f"'{kernel}' for '{architecture}'", "")
            uses = re.findall(r"(\d+) bytes (stack frame|spill \w+|lmem|cumulative stack)", report)
            if not uses:
                yield f"ptxas reported nothing for {kernel} on {architecture}"
            for size, use in uses:
                if int(size):
                    yield f"{kernel} on {architecture} has {size} bytes of {use}"


def main() -> int:
    directory, architectures = Path(sys.argv[1]), sys.argv[2].split(",")
    reduce, gate = (
        dict(sections(r"\.entry (\w+)", (directory / name).read_text()))
        for name in ("reduce.ptx", "gate.ptx")
    )
    faults = [
        *reduce_faults(reduce),
        *log_faults((directory / "reduce.log").read_text(), KERNELS, architectures),
        *gate_faults(gate),
        *log_faults((directory / "gate.log").read_text(), gate, architectures),
    ]
    count = len(KERNELS) + len(gate)
    print("\n".join(faults) or f"{count} kernels are sound on {', '.join(architectures)}")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
