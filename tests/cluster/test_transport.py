"""Channels, RPC connections and heartbeats, all within this process."""

import socket
from dataclasses import replace

import pytest

from raydec.cluster.transport.channel import Address, Receiver, Sender, new_secret
from raydec.cluster.transport.heartbeat import HeartbeatMonitor
from raydec.cluster.transport.messages import Cancel
from raydec.cluster.transport.rpc import RpcConnection


def test_a_channel_drops_a_message_signed_with_another_secret():
    receiver = Receiver("127.0.0.1", new_secret(), Cancel)
    wrong_sender = Sender(replace(receiver.address, secret=new_secret()))
    right_sender = Sender(receiver.address)
    wrong_sender.send(Cancel("theirs"))
    assert receiver.receive(1.0) is None
    right_sender.send(Cancel("ours"))
    # If the wrong message came late, dropping it ends the first of these waits.
    assert (receiver.receive(10.0) or receiver.receive(10.0)) == Cancel("ours")


def connect_pair(client_secret, server_secret):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = Address(f"tcp://127.0.0.1:{listener.getsockname()[1]}", client_secret)
        client = RpcConnection.connect(address, Cancel)
        accepted, _ = listener.accept()
        return client, RpcConnection(accepted, server_secret, Cancel)


def test_an_rpc_connection_keeps_messages_apart_and_reports_a_disconnection():
    client, server = connect_pair(b"secret", b"secret")
    assert server.receive(0) is None
    messages = [Cancel("a"), Cancel("b" * 100_000), Cancel("")]
    for message in messages:
        client.send(message)
    client.close()
    assert [server.receive(10) for _ in messages] == messages
    with pytest.raises(ConnectionError, match="closed the connection"):
        server.receive(10)


def test_an_rpc_connection_refuses_a_peer_with_another_secret():
    client, server = connect_pair(b"guess", b"secret")
    client.send(Cancel("a"))
    with pytest.raises(ConnectionError, match="wrong signature"):
        server.receive(10)


def test_a_peer_is_timed_out_only_while_its_heartbeat_stands_still():
    monitor = HeartbeatMonitor(timeout_polls=2)
    timed_out = [monitor.poll({"live": poll, "frozen": 7}) for poll in range(4)]
    assert timed_out == [set(), set(), {"frozen"}, {"frozen"}]
    assert monitor.poll({"live": 4, "frozen": 8}) == set()


def test_a_peer_that_was_absent_from_a_poll_starts_afresh():
    monitor = HeartbeatMonitor(timeout_polls=1)
    polls = [{"peer": 0}, {}, {"peer": 0}, {"peer": 0}]
    assert [monitor.poll(heartbeats) for heartbeats in polls] == [set(), set(), set(), {"peer"}]
