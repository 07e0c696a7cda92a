"""What makes the server start quickly: which processes it runs, and where they come from."""

import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="there is a fork server only on Linux")
def test_every_actor_is_a_child_of_the_fork_server(server):
    parents = {" ".join(process.parent().cmdline()) for process in server.roles().values()}
    assert len(parents) == 1
    assert "raydec.cluster.fork_server.server" in parents.pop()


def test_ray_runs_neither_its_dashboard_nor_its_autoscaler(server):
    names = [" ".join(process.cmdline()[:3]) for process in server.processes()]  # a title, or Python and a script
    assert any("log_monitor.py" in name for name in names)
    assert [name for name in names if "dashboard" in name.lower() or "autoscaler" in name] == []
