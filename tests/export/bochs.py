"""`python bochs.py MODEL PROGRAM` runs a static program on a processor that Bochs emulates.

The disk starts with the lengths of the program and of its standard input, and then has both. The
ROM overwrites that with the exit status, the length of the output, and the output.
"""

import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

_HEADER = struct.Struct("qq")
_ROM = """-O1 -mgeneral-regs-only -ffreestanding -fno-pie -fno-stack-protector -nostdlib -static
-Wl,-N,-e0,-Ttext=0xF0000,-Tbss=0x8000,--section-start=.reset=0xFFFF0,--build-id=none,--no-warn-rwx-segments"""
_MACHINE = """
cpu: model={model}, ips=1000000, reset_on_triple_fault=0
memory: guest=256, host=256
romimage: file=rom
ata0-master: type=disk, path=disk, mode=flat
pci: enabled=0
display_library: term
sound: driver=dummy
speaker: enabled=0
log: log
panic: action=fatal
"""


def build_rom(folder):
    source, rom = Path(__file__).with_name("bochs_rom.c"), Path(folder, "rom")
    subprocess.run(["cc", *_ROM.split(), "-o", rom, source], check=True)
    subprocess.run(["objcopy", "-Obinary", "-j.text", "-j.rodata", "-j.reset", rom], check=True)


def emulate(folder, model, program, given):
    """The program's output. `folder` must have the ROM."""
    with Path(folder, "disk").open("w+b", buffering=0) as disk:
        disk.write(_HEADER.pack(len(program), len(given)) + program + given)
        disk.truncate(400 * 16 * 63 * 512)  # Cylinders, heads and sectors.
        Path(folder, "bochsrc").write_text(_MACHINE.format(model=model))
        # Debian's Bochs 2.7 starts in its debugger, which `c` continues and `q` quits.
        options = {"cwd": folder, "env": os.environ | {"TERM": "dumb"}, "capture_output": True}
        done = subprocess.run(
            ["bochs", "-q", "-f", "bochsrc"], input=b"c\nq\n", timeout=500, **options
        )
        disk.seek(0)
        status, count = _HEADER.unpack(disk.read(_HEADER.size))
        if b"Shutdown port" not in done.stderr:
            raise RuntimeError(
                done.stderr[-300:].decode() + Path(folder, "log").read_text()[-1000:]
            )
        if status:
            raise RuntimeError(f"the exit status is {status:#x}: {disk.read(count)[-200:]}")
        return disk.read(count)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        build_rom(folder)
        program, given = Path(sys.argv[2]).read_bytes(), sys.stdin.buffer.read()
        sys.stdout.buffer.write(emulate(folder, sys.argv[1], program, given))
