"""The assembly of kernels, for any level."""

import json
import re
import tempfile
from pathlib import Path

from manylane.backends.cpu.isa import LEVELS
from manylane.backends.cpu.toolchain.kernel import command_for
from manylane.backends.native import compilers

_FOLDER = tempfile.TemporaryDirectory()
"""One for all, since a compiler's process is started anew for other variables."""


def listing(level, name, **options):
    module, environment = command_for(LEVELS[level])
    command = compilers.Command(module, (*environment, ("MANYLANE_LISTINGS", _FOLDER.name)))
    compilers.submit(compilers.Job(command, json.dumps([name, options]), len)).result()
    (file,) = Path(_FOLDER.name).iterdir()
    assembly = file.read_text()
    file.unlink()
    return assembly


def stretches(assembly):
    """The instructions from each label or branch up to the next."""
    parts = re.split(r"^(?:\S+:|\t(?:j\w+|b|b\.\w+|[ct]bn?z)\t).*$", assembly, flags=re.M)
    return ["".join(re.findall(r"^\t[a-z{].*\n", part, re.M)) for part in parts]


def inner_loops(assembly):
    """Of Arm: those without a label or another branch in them, with the branch that ends them."""
    body = r"(?:\t(?!b\t|b\.|[ct]bn?z).*\n)*"
    found = re.findall(rf"^(\.LBB\w+):\n({body}\t(?:b\.\w+|cbn?z)\t.*\1\n)", assembly, re.M)
    return [f"{label}:\n{loop}" for label, loop in found]


def count(instruction, code):
    return len(re.findall(rf"^\t(?:{instruction})\s", code, re.M))


def stack_of(assembly):
    """A pattern for Arm's addresses on the stack. Without a frame, x29 is like any register."""
    return r"\[(?:sp|x29)\b" if re.search(r"\t(?:mov|add)\tx29, sp", assembly) else r"\[sp\b"
