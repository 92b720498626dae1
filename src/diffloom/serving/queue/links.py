"""Sockets between rank 0 and the other ranks, which carry commands and reports, and detect a dead rank.

torch's collectives can do neither: they time out while the server is idle, and on a GPU they hang when a peer dies.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener
from queue import SimpleQueue
from typing import Any

from diffloom.io.logs import log
from diffloom.serving.queue.messages import Command, ModelLoaded, Report, Stop
from diffloom.serving.settings import is_loopback
from diffloom.split.world import World

_HEARTBEAT_SECONDS = 1
_TIMEOUT_SECONDS = 6
_LAUNCHER_GRACE_SECONDS = 2
"""The delay before exiting, in which the launcher can notice the dead rank and report how it died."""


class RankLinks:
    """One rank's connections: rank 0 has one to every other rank, and the others have one to rank 0."""

    def __init__(self, world: World) -> None:
        self.inbox: SimpleQueue[Command] = SimpleQueue()
        """The commands for this rank's worker."""
        self.on_report: Callable[[Report | ModelLoaded], None] = lambda report: None
        """The function that rank 0 calls with each worker's reports."""
        self._is_stopping = False
        self._connections = _connect(world) if world.ranks.size > 1 else {}
        self._locks = {rank: threading.Lock() for rank in self._connections}
        for rank in self._connections:
            threading.Thread(target=self._listen, args=(rank,), daemon=True).start()
            threading.Thread(target=self._send_heartbeats, args=(rank,), daemon=True).start()

    def send(self, rank: int, message: Command | Report | ModelLoaded | None) -> None:
        """Send a command or a report to a rank. Rank 0 may send to itself. None is a heartbeat."""
        if rank not in self._connections:
            self._deliver(message)
            return
        with self._locks[rank], suppress(OSError):  # `_listen` reports a broken connection.
            self._connections[rank].send(message)

    def stop(self) -> None:
        """Tell every rank's worker to stop."""
        self._is_stopping = True
        for rank in (*self._connections, 0):
            self.send(rank, Stop())

    def _deliver(self, message: Any) -> None:
        if isinstance(message, Stop):
            self._is_stopping = True
        if isinstance(message, Command):
            self.inbox.put(message)
        elif message is not None:
            self.on_report(message)

    def _send_heartbeats(self, rank: int) -> None:
        while not self._is_stopping:
            self.send(rank, None)
            time.sleep(_HEARTBEAT_SECONDS)

    def _listen(self, rank: int) -> None:
        with suppress(EOFError, OSError):
            while self._connections[rank].poll(_TIMEOUT_SECONDS):
                self._deliver(self._connections[rank].recv())
        time.sleep(_LAUNCHER_GRACE_SECONDS)
        if not self._is_stopping:
            log.error("process %d has died or does not respond, so the server exits", rank)
            os._exit(1)  # The main thread may be stuck in a collective.


def _connect(world: World) -> dict[int, Connection]:
    """Connect every rank to rank 0, and return this rank's connections by the rank at their other end."""
    host = "127.0.0.1" if world.local_ranks == world.ranks.size else os.environ["MASTER_ADDR"]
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
