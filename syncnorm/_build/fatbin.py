"""Which GPUs a library holds code for, read from its fat binaries. Needs no CUDA toolkit."""

import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .gpus import Capability, supported

# The magic number, version 1 and a header of 16 bytes; then the length of the entries.
_FAT_BINARY = re.compile(rb"\x50\xed\x55\xba\x01\x00\x10\x00(.{8})", re.DOTALL)
_ENTRY = struct.Struct("<H2xIQ12xI")  # kind, header length, code length, architecture
_PTX, _MACHINE_CODE = 1, 2


class Target(NamedTuple):
    major: int
    minor: int
    is_ptx: bool

    def __str__(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.major}{self.minor}"

    def runs_on(self, capability: Capability) -> bool:
        """The driver compiles PTX for any later GPU; machine code stays within its generation."""
        is_new_enough = capability >= (self.major, self.minor)
        return is_new_enough and (self.is_ptx or capability[0] == self.major)


def targets(library: Path) -> list[Target]:
    content, found = library.read_bytes(), set()
    for match in _FAT_BINARY.finditer(content):
        offset = match.end()
        end = min(offset + int.from_bytes(match[1], "little"), len(content))
        while offset + _ENTRY.size <= end:
            kind, header_length, code_length, architecture = _ENTRY.unpack_from(content, offset)
            if header_length < _ENTRY.size:
                break
            if kind in (_PTX, _MACHINE_CODE):
                found.add(Target(architecture // 10, architecture % 10, kind == _PTX))
            offset += header_length + code_length
    return sorted(found)


def unserved(library: Path, gpus: Iterable[Capability]) -> list[Capability]:
    """The GPUs that the library has no code for. None, if its format is unknown."""
    found = targets(library)
    return [gpu for gpu in supported(gpus) if found and not any(t.runs_on(gpu) for t in found)]


def describe(library: Path) -> str:
    return f"for {' '.join(map(str, targets(library))) or 'unknown GPUs'}: {library}"
