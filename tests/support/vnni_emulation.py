"""Run the VNNI kernels' real machine code on an x86 CPU that lacks only their two instructions.

In the loaded extension, each vpdpbusd and vpdpwssd is overwritten with a jump to a stub that
computes the same from older instructions, and keeps every other register and the flags.
"""

import ctypes
import functools
import mmap
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import qnn
from qnn import _kernels

HOSTS = {"avxvnni": "avx2", "avx512vnni": "avx512bw"}
SITE = re.compile(r"^ *(\w+):\t([\w ]+)\t(\{vex\} )?(vpdp\w+) +(\S+),(%\w+),(%\w+)", re.MULTILINE)
FRAME = 128 + 3 * 64  # the red zone, and three saved vectors
STUB_BYTES = 256
# Mapped now, beside the extension that has just loaded, since a jump reaches only 2 GB.
STUB_SPACE = {name: mmap.mmap(-1, 16384 * STUB_BYTES, access=mmap.ACCESS_COPY) for name in HOSTS}

# Each adds the dot products of x and w to acc, and may overwrite w, a and b.
BODIES = {
    "vpdpwssd": "vpmaddwd {x},{w},{w}; vpaddd {w},{acc},{acc}",
    "vpdpbusd": """
        vpsllw $8,{x},{a}; vpsrlw $8,{a},{a}; vpsllw $8,{w},{b}; vpsraw $8,{b},{b}
        vpmaddwd {a},{b},{a}
        vpsrlw $8,{x},{b}; vpsraw $8,{w},{w}; vpmaddwd {b},{w},{w}
        vpaddd {a},{acc},{acc}; vpaddd {w},{acc},{acc}""",
}


def emulated_isas():
    """Return the instruction sets that this CPU runs only after `emulate`."""
    native = qnn.supported_isas()
    if not all(map(shutil.which, ["objdump", "as", "objcopy"])):
        return []
    return [name for name, host in HOSTS.items() if name not in native and host in native]


def _stub(resume, whole, instruction, source, x, acc):
    """`whole` names the registers at their full width, at which they must be saved."""
    assert "%rip" not in source
    spare = [n for n in range(16) if not re.search(rf"mm{n}\b", f"{source},{x},{acc}")][:3]
    w, a, b = (f"{acc[:4]}{n}" for n in spare)
    source, broadcast, _ = source.partition("{1to")
    if "(%rsp" in source:
        source = f"{FRAME}+{source}".replace("+(", "(")
    lines = [f"lea -{FRAME}(%rsp),%rsp"]
    lines += [f"vmovups {whole}{n},{64 * i}(%rsp)" for i, n in enumerate(spare)]
    lines.append(f"{'vpbroadcastd' if broadcast else 'vmovups'} {source},{w}")
    lines.append(BODIES[instruction].format(x=x, w=w, acc=acc, a=a, b=b))
    lines += [f"vmovups {64 * i}(%rsp),{whole}{n}" for i, n in enumerate(spare)]
    lines += [f"lea {FRAME}(%rsp),%rsp", "jmp *0(%rip)", f".quad {resume}\n"]
    return "\n".join(lines)


def _assemble(source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stubs")
        subprocess.run(["as", "-o", path], input=source, check=True, text=True)
        subprocess.run(["objcopy", "-O", "binary", "-j", ".text", path], check=True)
        return path.read_bytes()


def _overwrite(address, code):
    page = address - address % mmap.PAGESIZE
    span = ctypes.c_void_p(page), ctypes.c_size_t(address + len(code) - page)
    mprotect, runnable = ctypes.CDLL(None).mprotect, mmap.PROT_READ | mmap.PROT_EXEC
    assert mprotect(*span, runnable | mmap.PROT_WRITE) == 0
    ctypes.memmove(address, code, len(code))
    assert mprotect(*span, runnable) == 0


@functools.cache
def emulate(isa):
    """Patch this process's copy of an instruction set's kernels."""
    command = ["objdump", "--disassemble", "--insn-width=15", _kernels.__file__]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    anchor = re.search(r"^(\w+) <PyInit__kernels\S*>:", listing, re.MULTILINE)[1]
    loaded = ctypes.cast(ctypes.CDLL(_kernels.__file__).PyInit__kernels, ctypes.c_void_p).value
    sites, source = [], ""
    for offset, code, vex, *operation in SITE.findall(listing):
        if bool(vex) == (isa == "avxvnni"):
            site = loaded - int(anchor, 16) + int(offset, 16)
            source += _stub(site + len(code.split()), "%ymm" if vex else "%zmm", *operation)
            sites.append(site)
            source += f".org {len(sites) * STUB_BYTES}\n"
    assert 0 < len(sites) * STUB_BYTES <= len(STUB_SPACE[isa])
    stubs = ctypes.addressof(ctypes.c_char.from_buffer(STUB_SPACE[isa]))
    _overwrite(stubs, _assemble(source))
    for index, site in enumerate(sites):
        distance = stubs + index * STUB_BYTES - (site + 5)  # no VNNI instruction is shorter than 5
        _overwrite(site, b"\xe9" + distance.to_bytes(4, "little", signed=True))
