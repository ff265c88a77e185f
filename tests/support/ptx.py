"""PTX as a graph, in which one can ask what a thread may have done last, or may do next."""

import re
from dataclasses import dataclass, field
from pathlib import Path

# The first pattern that fits an opcode gives its kind. Data is in global memory.
KINDS = {
    "barrier": r"bar\.(sync|red)",
    "wave barrier": r"bar\.warp",
    "fence": r"fence|membar",
    "local": r"(ld|st|atom)(\.volatile)?\.(shared|param|local|const)",
    "polled load": r"ld\.relaxed.*u32",
    "polled store": r"st\.relaxed.*u32",
    "flag load": r"ld\.relaxed",
    "flag store": r"st\.relaxed",
    "flag update": r"red\.|atom\.",
    "data load": r"ld\.",
    "row store": r"st\..*v4",
    "data store": r"st\.",
    "end": r"ret|exit",
}
_LOCATION = re.compile(r"\.loc\s.*?(?:inlined_at (\d+) (\d+) \d+)?$")
_INSTRUCTION = re.compile(r"(@\S+\s+)?([a-z][\w.:]*)\s*(.*);")


@dataclass(eq=False)
class Step:
    opcode: str
    kind: str
    file: str = ""  # of the call to the platform's function, relative to csrc
    line: int = 0
    earlier: list = field(default_factory=list, repr=False)
    later: list = field(default_factory=list, repr=False)

    def last(self, *kinds):
        """The steps of these kinds that may be the last before this one, and the kernel's start."""
        return self._nearest("earlier", {*kinds, "start"})

    def next(self, *kinds):
        return self._nearest("later", {*kinds, "end"})

    def _nearest(self, direction, kinds):
        seen, open_ = set(), [self]
        while open_:
            fresh = set(getattr(open_.pop(), direction)) - seen
            seen |= fresh
            open_ += [step for step in fresh if step.kind not in kinds]
        return {step for step in seen if step.kind in kinds}


def kernels_in(ptx, csrc):
    """The steps of each kernel. The PTX must have been compiled with -lineinfo."""
    files = {
        number: str(Path(name)).removeprefix(f"{csrc}/")
        for number, name in re.findall(r'\.file\s+(\d+) "(.*)"', ptx)
    }
    bodies = re.findall(r"\.entry ll_ep_(\w+)\(.*?^\{(.*?)^\}", ptx, re.DOTALL | re.MULTILINE)
    return {name: _steps(body, files) for name, body in bodies}


def _steps(body, files):
    steps, labels, jumps, call_site = [Step("", "start")], {}, [], ()
    falls_through = True
    for line in map(str.strip, body.splitlines()):
        if location := _LOCATION.match(line):
            call_site = (files[location[1]], int(location[2])) if location[1] else ()
            continue
        if line.endswith(":"):
            step = labels[line[:-1]] = Step("", "label")
            ends_path = False
        elif instruction := _INSTRUCTION.match(line):
            guard, opcode, operands = instruction.groups()
            kind = next((kind for kind, start in KINDS.items() if re.match(start, opcode)), "other")
            step, is_jump = Step(opcode, kind, *call_site), opcode.startswith("bra")
            ends_path = not guard and (is_jump or kind == "end")
            if is_jump:
                jumps.append((step, operands))
        else:
            continue
        if falls_through:
            _link(steps[-1], step)
        steps.append(step)
        falls_through = not ends_path
    for step, label in jumps:
        _link(step, labels[label])
    return steps


def _link(first, second):
    first.later.append(second)
    second.earlier.append(first)
