"""A server that learns its drafter, and an operator who changes drafters, under running streams."""

import json
import threading
from contextlib import contextmanager

import openai
import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from loadtests.server import Server, wait_for
from raydec.cli.main import app
from tests.checkpoints import edit_config
from tests.clients import client_of
from tests.deploy.pods import http_request
from tests.drafters import upstream
from tests.pages import open_page
from tests.training.targets import random_prompts, save_counting_target

pytestmark = pytest.mark.slow


def complete(server, prompt, max_tokens=24, extra_body=None, **speculation):
    options = {
        "max_tokens": max_tokens,
        "temperature": 0,
        "extra_body": {"speculation": speculation, "ignore_eos": True} | (extra_body or {}),
    }
    return client_of(server).completions.create(model=server.model, prompt=prompt, **options)


def learning(server):
    return json.loads(server.get("/status"))["learning"]


@contextmanager
def streams_running(server, **speculation):
    """Keeps requests running for the length of the block, and checks that each gets the text of no speculation."""
    prompts = random_prompts(4, seed=9)
    expected = [each.text for each in complete(server, prompts, 64, learn=False, max_depth=0).choices]
    stop = threading.Event()
    results = []

    def run():
        while not stop.is_set():
            try:
                results.append(
                    [each.text for each in complete(server, prompts, 64, learn=False, **speculation).choices]
                )
            except openai.BadRequestError as error:  # its drafter has been removed
                assert "is not a drafter here" in str(error)
                return
            except Exception as error:
                results.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert results
    assert results == [expected] * len(results)


def send_traffic(server, seed, count=96):
    prompts = random_prompts(count, seed)
    for first in range(0, count, 4):
        complete(server, prompts[first : first + 4])


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_counting_target(tmp_path_factory.mktemp("target"))


def test_it_learns_at_tp_2_swaps_under_running_streams_and_goes_on_after_a_kill_and_a_restart(
    target, tmp_path, browser
):
    with Server(target, tp=2, learn=tmp_path) as server:
        complete(server, "not this one", learn=False)
        complete(server, "nor this", extra_body={"cache_salt": "a tenant's"})
        complete(server, "but this", extra_body={"cache_salt": "a tenant's"}, learn=True)
        send_traffic(server, seed=0)
        wait_for(lambda: learning(server)["num_requests"] == 97, "the trainer to take the requests")
        assert server.metric("learning_requests_total") == 97
        ranks = server.replicas()[0]["ranks"]
        wait_for(lambda: server.replicas()[0].get("drafter_version"), "a first version")

        trainer_pid = learning(server)["trainer_pid"]
        server.signal(trainer_pid)
        wait_for(lambda: learning(server)["trainer_pid"] != trainer_pid, "another trainer")
        send_traffic(server, seed=1)
        wait_for(lambda: len(learning(server)["versions"]) >= 2, "a second version")

        # The trainer gives way to streams, so the swap under them is made as it would make it.
        with streams_running(server):
            wait_for(lambda: learning(server)["trainer_up"], "the trainer")
            current = tmp_path / "current"
            wait_for(lambda: server.replicas()[0]["drafter_version"] == int(current.resolve().name), "the last version")
            running = server.replicas()[0]["drafter_version"]
            # A tiny target's step times are noisy, so some versions are judged to gain nothing.
            gains = {each["number"]: each["expected_gain"] for each in learning(server)["versions"]}
            on_disk = [number for number in gains if (tmp_path / "versions" / str(number)).exists()]
            other = max(set(on_disk) - {running}, key=gains.get)
            (tmp_path / "link").symlink_to(f"versions/{other}")
            (tmp_path / "link").replace(current)
            wait_for(lambda: server.replicas()[0]["drafter_version"] != running, "the swap")
            wait_for(lambda: server.metric("drafter_acceptance") > 0.1, "the new version's drafts")
        assert server.replicas()[0]["ranks"] == ranks
        assert server.metric("drafter_restarts_total") == 0
        assert server.metric("learning_version") > 0
        assert server.metric("learning_expected_gain") > 1

        send_traffic(server, seed=2, count=8)
        wait_for(lambda: any(each["measured_gain"] for each in learning(server)["versions"]), "a measured gain")
        with open_page(browser, server.url + "/") as page:
            expect(page.locator("#learning table")).to_contain_text("current")
            expect(page.locator("#learning polyline")).to_have_count(2)
        before = learning(server)
    assert not server.survivors

    with Server(target, tp=2, drafter_tp=1, learn=tmp_path, learn_workers=2) as server:
        wait_for(lambda: server.replicas()[0].get("drafter_version"), "the last version")
        with streams_running(server):
            send_traffic(server, seed=3)
            wait_for(
                lambda: learning(server)["num_training_steps"] > before["num_training_steps"] + 10, "Ray Train", 300
            )
        assert learning(server)["versions"][0]["published_at"] == before["versions"][0]["published_at"]
    assert not server.survivors


def test_an_operator_loads_replaces_and_removes_drafters(tiny, tmp_path_factory):
    target = tiny(**upstream.TARGET)
    block, chain, other_layers, cut = (tmp_path_factory.mktemp(name) for name in ("block", "chain", "other", "cut"))
    upstream.make_eagle(chain, target, taps=[2, 3, 5])
    upstream.make_eagle(cut, target, taps=[2, 3, 5])
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-8])
    upstream.make_eagle(other_layers, target, taps=[0, 1])
    upstream.DRAFTER_FORMATS["dflash"](block, target)
    config = json.loads((block / "config.json").read_text())["dflash_config"]
    edit_config(block, dflash_config=config | {"target_layer_ids": [1, 2, 4][: len(config["target_layer_ids"])]})
    keys = {"RAYDEC_API_KEY": "clients'", "RAYDEC_ADMIN_KEY": "operator's"}

    def drafter(*arguments, key=keys["RAYDEC_ADMIN_KEY"]):
        done = CliRunner().invoke(app, ["drafter", *map(str, arguments), "--url", server.url, "--admin-key", key])
        return str(done.exception) if done.exception else done.stdout

    def drafted(name):
        return complete(server, [list(range(2, 40))], 4, drafter=name).speculation["drafted"]

    flags = {"tp": 2, "drafter_tp": 2, "min_replicas": 2, "swap_drafters": True, "depth": 2}
    with Server(target, environment=keys, **flags) as server:
        assert "401" in drafter("load", "new", chain, key=keys["RAYDEC_API_KEY"])
        assert http_request(f"{server.url}/admin/drafters")[0] == 401
        assert http_request(f"{server.url}/status", token=keys["RAYDEC_ADMIN_KEY"])[0] == 401
        ranks = [each["ranks"] for each in server.replicas()]

        with streams_running(server):
            assert drafter("load", "new", chain) == f"default=ngram\nnew={chain}\n"
            assert [len(each["drafters"]) for each in server.replicas()] == [2, 2]
            wait_for(lambda: drafted("new"), "its drafts")
            for bad, cause in (
                (other_layers, "restart it with that drafter"),
                (cut, "cut off"),
                ("/no/such", "no folder"),
            ):
                assert cause in drafter("load", "new", bad)
            assert drafter("list") == f"default=ngram\nnew={chain}\n"
        with streams_running(server, drafter="new"):
            assert drafter("load", "new", block) == f"default=ngram\nnew={block}\n"
            assert drafter("load", "default", target) == f"default={target}\nnew={block}\n"
            assert drafter("remove", "new") == f"default={target}\n"
        with pytest.raises(openai.BadRequestError, match="these are: default"):
            drafted("new")
        assert "can't be removed" in drafter("remove", "default")
        assert "there is no drafter new" in drafter("remove", "new")
        assert "letters, digits" in drafter("load", "a,b=c", "ngram")
        assert [each["ranks"] for each in server.replicas()] == ranks
        assert server.metric("drafter_restarts_total") == 0

        for replica in server.replicas():
            server.signal(replica["drafters"][0]["pid"])
        wait_for(lambda: server.metric("drafter_restarts_total") == 2, "the drafters to be missed")
        wait_for(lambda: drafted("default") >= 2, "the operator's drafter again")
        assert keys["RAYDEC_ADMIN_KEY"] not in server.log()
