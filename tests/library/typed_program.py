"""A user's program for mypy to check. It also fails if a line that is ignored has no error."""

import numpy

import shmtransport


def use(pipe: shmtransport.Pipe, group: shmtransport.Group) -> list[bytes]:
    pipe.send(numpy.zeros(3))
    pipe.recv_into(numpy.zeros(3))
    group.all_reduce(numpy.zeros(3))
    pipe.send("text")  # type: ignore[arg-type]
    with pipe.reserve(8) as buffer, pipe.recv_view() as view:
        numpy.frombuffer(buffer)[:] = numpy.frombuffer(view)
    return list(pipe)
