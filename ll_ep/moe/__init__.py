"""What goes between dispatch and combine: grouped GEMMs, and a whole layer. See docs/moe.md."""

from ._balancing import expert_loads, move_experts
from ._experts import Experts
from ._gemms.functions import down_gemm, gate_up_gemm, up_gemm
from ._gemms.rows import SortedRows
from ._layer import MoE
from ._weights.forms import Weights

__all__ = [
    "Experts",
    "MoE",
    "SortedRows",
    "Weights",
    "down_gemm",
    "expert_loads",
    "gate_up_gemm",
    "move_experts",
    "up_gemm",
]
