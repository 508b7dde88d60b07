"""Files of format 1 cannot spoil the outputs of a call that faults. So their calls take turns and wait."""

import threading
from abc import abstractmethod
from collections.abc import Sequence

from ...support import dims
from ...support.gpu import call_driver
from ..context import on_gpu
from ..executor import interface
from ..executor.interface import Executor, Request
from ..signature import Extents, Signature

_LOCK = threading.Lock()  # for all models, as they may share TVM's memory pool


class WaitingExecutor(Executor):
    def __init__(self, signature: Signature, device: int) -> None:
        self.signature, self.device, self._was_captured = signature, device, False

    def sizes(self, *shapes: Sequence[int]) -> tuple[list[int], list[Extents]]:
        found = self.signature.sizes(
            dict(zip(self.signature.inputs, map(tuple, shapes), strict=True))
        )
        specs = self.signature.outputs.values()
        outputs = [tuple(dims.substitute(dim, found) for dim in spec.shape) for spec in specs]
        return [found[symbol] for symbol in sorted(found)], outputs

    @abstractmethod
    def enqueue(self, request: Request, stream: int, capturing: bool) -> int: ...

    def run(self, request: Request) -> int:
        stream = max(request[interface.STREAM], 0)
        with _LOCK, on_gpu(self.device):
            capturing = bool(call_driver("cuStreamIsCapturing", stream))
            self._was_captured |= capturing
            if outcome := self.enqueue(request, stream, capturing):
                return outcome
            if capturing:
                return interface.CAPTURED
            call_driver("cuStreamSynchronize", stream)
            return interface.FAULT if self.take_fault(request) else interface.DONE

    def log_faults(self) -> None:
        """Only a caller's graph can have left one."""
        with _LOCK:
            super().log_faults()

    def is_in_a_graph(self) -> bool:
        return self._was_captured
