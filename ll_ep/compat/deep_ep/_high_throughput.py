"""What engines look up of the high-throughput mode, which is not offered."""

from dataclasses import dataclass
from typing import Any, NoReturn


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"{what} belongs to DeepEP's high-throughput mode, and ll_ep has the low-latency mode "
        "only. Start vLLM with --all2all-backend deepep_low_latency, or SGLang with "
        "--deepep-mode low_latency"
    )


@dataclass
class Config:
    """Tunes the high-throughput mode, so it has no effect and asks for no memory."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0


class HighThroughput:
    num_sms = 20

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """As in DeepEP, it does not limit the low-latency kernels."""
        if new_num_sms % 2:
            raise ValueError(f"new_num_sms={new_num_sms} is odd; pass an even number")
        HighThroughput.num_sms = new_num_sms

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(HighThroughput.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(HighThroughput.num_sms)

    def get_dispatch_layout(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("get_dispatch_layout()")

    def dispatch(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("dispatch()")

    def combine(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("combine()")
