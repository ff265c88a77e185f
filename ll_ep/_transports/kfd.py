"""How this host's AMD GPUs are linked, according to their kernel driver, KFD.

HIP tells only of the GPUs that a process may see, and Ray and Slurm show each rank one.
"""

import uuid
from pathlib import Path

NODES = Path("/sys/class/kfd/kfd/topology/nodes")  # the CPUs and the GPUs
_XGMI = 11  # a link's type
_NO_ATOMICS_OF_64_BITS, _NO_PEER_ACCESS = 1 << 3, 1 << 4  # among its flags


def _properties(folder: Path) -> dict[str, int]:
    try:
        lines = (folder / "properties").read_text().splitlines()
    except OSError:  # a container or a cgroup withholds that GPU
        return {}
    return {name: int(value) for name, value in map(str.split, lines)}


def _node_of(gpu: str | None) -> Path | None:
    """The bytes of an AMD GPU's UUID are the hexadecimal digits of the driver's id for it."""
    for node in NODES.glob("*"):
        digits = f"{_properties(node).get('unique_id', 0):016x}"
        if str(uuid.UUID(bytes=digits.encode())) == gpu:
            return node
    return None


def has_atomics(own_gpu: str | None, other_gpu: str | None) -> bool:
    """Whether xGMI carries atomics between the GPUs with these UUIDs. False in doubt."""
    own, other = _node_of(own_gpu), _node_of(other_gpu)
    if own is None or other is None:
        return False
    for link in map(_properties, own.glob("io_links/*")):
        if link.get("node_to") == int(other.name) and link["type"] == _XGMI:
            return not link["flags"] & (_NO_ATOMICS_OF_64_BITS | _NO_PEER_ACCESS)
    return False
