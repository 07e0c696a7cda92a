import socket
from dataclasses import replace

import pytest

from raydec.cluster.transport.channel import Address, Receiver, Sender, new_secret
from raydec.cluster.transport.messages import Cancel
from raydec.cluster.transport.rpc import RpcConnection


def test_a_message_without_the_secret_is_dropped():
    inbox = Receiver("127.0.0.1", new_secret(), Cancel)
    stranger, friend = Sender(replace(inbox.address, secret=new_secret())), Sender(inbox.address)
    stranger.send(Cancel("theirs"))
    assert inbox.receive(1.0) is None
    friend.send(Cancel("ours"))
    assert (inbox.receive(10.0) or inbox.receive(10.0)) == Cancel("ours")


def line_pair(ours, theirs):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        caller = RpcConnection.connect(Address(f"tcp://127.0.0.1:{listener.getsockname()[1]}", theirs), Cancel)
        return caller, RpcConnection(listener.accept()[0], ours, Cancel)


def test_a_line_keeps_messages_apart_and_reports_a_hang_up():
    caller, called = line_pair(b"secret", b"secret")
    assert called.receive(0) is None
    messages = [Cancel("a"), Cancel("b" * 100_000), Cancel("")]
    for message in messages:
        caller.send(message)
    caller.close()
    assert [called.receive(10) for _ in messages] == messages
    with pytest.raises(ConnectionError, match="hung up"):
        called.receive(10)


def test_a_line_refuses_a_peer_without_the_secret():
    caller, called = line_pair(b"secret", b"guess")
    caller.send(Cancel("a"))
    with pytest.raises(ConnectionError, match="lacks the secret"):
        called.receive(10)
