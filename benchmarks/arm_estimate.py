"""Estimate with llvm-mca how busy the Arm matrix tiles keep the multipliers.

It reads the object files of a real build, such as the one that `make test-arm` leaves.
"""

import argparse
import re
import subprocess
from pathlib import Path

# (object file, multiplying instructions, CPU, how many of them that CPU starts in a cycle)
TILES = [
    ("neon.o", ("smull", "smlal"), "cortex-a72", 1),
    ("arm_common.o", ("smlal",), "cortex-a72", 1),
    ("neondot.o", ("sdot",), "neoverse-n1", 2),
    ("arm_common.o", ("smlal",), "neoverse-n1", 1),
    ("neon.o", ("smull", "smlal"), "cortex-a53", 1),
    ("neondot.o", ("sdot",), "cortex-a55", 1),
    ("neoni8mm.o", ("usmmla",), "neoverse-n2", 2),
    ("neoni8mm.o", ("usmmla",), "neoverse-v1", 4),
]
ITERATIONS = 200
BRANCH = re.compile(r"(?:b|b\.\w+|cbn?z|tbn?z)\t.*0x(\w+) <.*")


def output_of(*command: str, text: str = "") -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def inner_loops(listing: str) -> list[list[str]]:
    """Return the instructions of each loop that has no branch but its last."""
    loops = []
    since_branch: dict[int, str] = {}
    for address, instruction in re.findall(r"^ +(\w+): +\t(.*)", listing, re.MULTILINE):
        since_branch[int(address, 16)] = instruction
        if branch := BRANCH.fullmatch(instruction):
            start = int(branch[1], 16)
            if start in since_branch:
                body = [line for at, line in since_branch.items() if at >= start]
                loops.append([*body[:-1], re.sub(r"0x\w+ <.*", ".", instruction)])
            since_branch = {}
    return loops


def count(loop: list[str], mnemonics: tuple[str, ...]) -> int:
    return sum(line.startswith(mnemonics) for line in loop)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, nargs="?", default="build/aarch64/objects")
    parser.add_argument("--llvm", default="-19", help="the suffix of LLVM's programs")
    arguments = parser.parse_args()
    paths = {path.name: str(path) for path in arguments.build.rglob("isa/*.o")}
    if not paths:
        parser.error(f"{arguments.build} holds no Arm object files; run `make test-arm` first")

    print("file        CPU          instructions  multiplies  cycles  of peak  stack accesses")
    for name, mnemonics, cpu, per_cycle in TILES:
        objdump = [f"llvm-objdump{arguments.llvm}", "--no-show-raw-insn", "--mattr=+all"]
        loops = inner_loops(output_of(*objdump, "--disassemble-symbols=gemm", paths[name]))
        loop = max(loops, key=lambda loop: count(loop, mnemonics))
        mca = [f"llvm-mca{arguments.llvm}", "-mtriple=aarch64", f"-iterations={ITERATIONS}"]
        report = output_of(*mca, f"-mcpu={cpu}", text="\n".join(loop))
        cycles = int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS
        multiplies = count(loop, mnemonics)
        spills = sum("[sp" in line for each in loops if count(each, mnemonics) for line in each)
        print(
            f"{name:11} {cpu:12} {len(loop):12} {multiplies:11} {cycles:7.1f}"
            f" {multiplies / per_cycle / cycles:8.0%} {spills:15}"
        )


if __name__ == "__main__":
    main()
