"""A socket from the first rank to each of the others. It carries orders and reports, and shows when a rank is gone.

Collectives could do neither: they time out while a server idles, and an accelerator's hang when a peer dies.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener
from queue import SimpleQueue

from diffloom.io.logs import log
from diffloom.serving.queue.messages import Arrived, Order, Report, Stop
from diffloom.serving.settings import is_loopback
from diffloom.split.world import World

_BEAT_SECONDS, _SILENT_SECONDS = 1, 6
# A launcher that notices first can say how the rank died.
_LAUNCHERS_SECONDS = 2


class Links:
    def __init__(self, world: World) -> None:
        self.inbox: SimpleQueue[Order] = SimpleQueue()
        self.on_report: Callable[[Report | Arrived], None] = lambda report: None
        self._is_main, self._is_stopping = world.is_main, False
        self._connections = _connect(world) if world.ranks.size > 1 else {}
        self._locks = {rank: threading.Lock() for rank in self._connections}
        for rank in self._connections:
            for work in (self._listen, self._beat):
                threading.Thread(target=work, args=(rank,), daemon=True).start()

    def order(self, rank: int, order: Order) -> None:
        self._send(rank, order) if rank else self.inbox.put(order)

    def report(self, report: Report | Arrived) -> None:
        self.on_report(report) if self._is_main else self._send(0, report)

    def stop(self) -> None:
        self._is_stopping = True
        for rank in (*self._connections, 0):
            self.order(rank, Stop())

    def _send(self, rank: int, message: object) -> None:
        with self._locks[rank], suppress(OSError):  # The listener reports a broken connection.
            self._connections[rank].send(message)

    def _beat(self, rank: int) -> None:
        while not self._is_stopping:
            self._send(rank, None)
            time.sleep(_BEAT_SECONDS)

    def _listen(self, rank: int) -> None:
        connection = self._connections[rank]
        with suppress(EOFError, OSError):
            while connection.poll(_SILENT_SECONDS):
                if (message := connection.recv()) is not None:
                    self._is_stopping |= isinstance(message, Stop)
                    self.on_report(message) if self._is_main else self.inbox.put(message)
        time.sleep(_LAUNCHERS_SECONDS)
        if not self._is_stopping:
            log.error("process %d is gone or does not answer, so the server ends", rank)
            os._exit(1)  # The main thread may be stuck in a collective.


def _connect(world: World) -> dict[int, Connection]:
    is_one_machine = world.local_ranks == world.ranks.size
    host = "127.0.0.1" if is_one_machine else os.environ["MASTER_ADDR"]
    if not world.is_main:
        port, key = world.ranks.broadcast_object(None)
        connection = Client((host, port), authkey=key)
        connection.send(world.ranks.index)
        return {0: connection}
    key = secrets.token_bytes(32)
    with Listener((host if is_loopback(host) else "", 0), backlog=world.ranks.size, authkey=key) as listener:
        world.ranks.broadcast_object((listener.address[1], key))
        accepted = [listener.accept() for _ in range(1, world.ranks.size)]
    return {connection.recv(): connection for connection in accepted}
