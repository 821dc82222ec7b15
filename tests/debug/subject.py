"""The program that these tests debug."""

import shutil
import subprocess
from pathlib import Path

import pytest

needs_gdb = pytest.mark.skipif(not shutil.which("gdb"), reason="gdb is not installed")


def build(folder, *flags):
    source, program = Path(__file__).parent / "programs/subject.c", folder / "subject"
    command = ["cc", "-g", "-D_GNU_SOURCE", "-fPIE", "-pie", "-pthread", *flags]
    subprocess.run([*command, source, "-o", program], check=True)
    return program
