"""KeyboardInterrupt for the main thread, at seeded random moments or once it is waiting."""

import contextlib
import gc
import itertools
import random
import signal
import threading

import pytest


def interrupt(call, *arguments):
    """Interrupt a call that would otherwise wait for ever."""
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    timer = threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            timer.start()
            call(*arguments)
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGUSR1, before)


class Storm(contextlib.AbstractContextManager):
    """Interrupts calls within `longest` seconds of their start. It borrows the alarm timer."""

    def __init__(self, longest=100e-6):
        self.count = 0
        self._longest, self._random, self._is_armed = longest, random.Random(1), False

    def __enter__(self):
        self._handler = signal.signal(signal.SIGALRM, self._handle)
        self._timer = signal.getitimer(signal.ITIMER_REAL)
        return self

    def __exit__(self, *_):
        signal.setitimer(signal.ITIMER_REAL, *self._timer)
        signal.signal(signal.SIGALRM, self._handler)

    def _handle(self, *_):
        if self._is_armed:
            self._is_armed = False
            raise KeyboardInterrupt

    def retry(self, call, *arguments):
        """Repeat the call until no interrupt lands in it. Each try gets more time."""
        for tries in itertools.count(1):
            calls = itertools.starmap(call, [arguments])
            was_collecting = gc.isenabled()
            gc.disable()  # an interrupt would be lost in the finalizer of unrelated garbage
            try:
                self._is_armed = True
                delay = self._random.uniform(1e-6, self._longest * 1.5**tries)
                signal.setitimer(signal.ITIMER_REAL, delay)
                (result,) = calls  # no signal is handled between this and `finally`
                return result
            except KeyboardInterrupt:
                self.count += 1
            finally:
                self._is_armed = False
                if was_collecting:
                    gc.enable()
        raise AssertionError
