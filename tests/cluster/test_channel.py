from dataclasses import replace

from raydec.cluster.channel import Inbox, Outbox, new_secret
from raydec.cluster.messages import Cancel


def test_a_message_without_the_secret_is_dropped():
    inbox = Inbox("127.0.0.1", new_secret(), Cancel)
    stranger, friend = Outbox(replace(inbox.address, secret=new_secret())), Outbox(inbox.address)
    stranger.send(Cancel("theirs"))
    assert inbox.receive(1.0) is None
    friend.send(Cancel("ours"))
    assert (inbox.receive(10.0) or inbox.receive(10.0)) == Cancel("ours")
