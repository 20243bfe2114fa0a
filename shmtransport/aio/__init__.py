"""Pipes for asyncio. They can talk to blocking pipes, and have the same options and errors."""

from shmtransport.aio._connecting import Listener, connect, listen
from shmtransport.aio._pipe import Pipe

__all__ = ["Listener", "Pipe", "connect", "listen"]
