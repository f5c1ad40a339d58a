"""Whether the backend's tensors are in daemon memory."""

import contextlib
from unittest import mock

import torch.distributed as dist
from device import DEVICE, segment_of

from gradbus._library import library
from gradbus.torch._collectives import Collectives


def is_daemon_buffer(address):
    """A client can reclaim only its own."""
    backend = dist.group.WORLD._get_backend(DEVICE)
    return library.gradbus_reclaim(backend._group._client.address, address) == 0


@contextlib.contextmanager
def nothing_staged():
    """The backend must make calls on floats, and give the library only daemon buffers for them."""
    call, are_daemons = Collectives._call, []

    def note(self, function, send, recv, *arguments, **named):
        if send.is_floating_point():
            are_daemons.extend(is_daemon_buffer(segment_of(tensor)) for tensor in (send, recv))
        call(self, function, send, recv, *arguments, **named)

    with mock.patch.object(Collectives, "_call", note):
        yield
    assert are_daemons and all(are_daemons), are_daemons
