"""Starting, idling, stopping and dying, on one rank and on several."""

import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import webuiapi

from support.commands import finish, refusal, spawn, wait_until
from support.servers import Server, adapter_folder, free_port, serving, terminate
from support.stock import difference, draw, load_stock

slow = pytest.mark.slow


def test_bad_settings_are_refused_before_loading(tiny):
    assert "--api-key" in refusal("serve", "nowhere", "--host=0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --host or --port" in refusal("serve", tiny("sd"), f"--port={taken.getsockname()[1]}")
    assert "multiples of 8" in refusal("serve", tiny("sd"), "--port=0", "--size=33")


@slow
def test_a_key_and_a_budget(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFLOOM_API_KEY", "secret")
    with serving(tiny("sd"), "--size=32", "--steps=2", "--max-memory=1500MiB", "--max-pixels=268435456") as server:
        assert [server.http.get(path).status_code for path in ("/", "/metrics", "/v1/models")] == [200, 401, 401]
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="wrong").models.list()
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret")
        assert client.images.generate(prompt="a fox").data[0].b64_json
        with pytest.raises(openai.BadRequestError, match="would not fit"):
            client.images.generate(prompt="a fox", size="8192x8192")
        assert webuiapi.WebUIApi(host="127.0.0.1", port=server.port, username="any", password="secret").get_sd_models()
        monkeypatch.delenv("DIFFLOOM_API_KEY")
        assert "DIFFLOOM_API_KEY" in refusal("generate", server.url, "a fox", "-o", tmp_path)


@slow
@pytest.mark.exhaustive
def test_replicas_idle_survive_a_bad_adapter_and_finish_on_sigterm(tiny, adapter, tmp_path):
    folder = adapter_folder(tmp_path / "loras", ink=adapter("sd"), other=adapter("sana"))
    words = "--split=data=2,tensor=2", "--loras", folder, "--size=32", "--steps=3", "--timeout=25"
    with serving(tiny("sd"), *words, ranks=4) as server, ThreadPoolExecutor() as pool:
        stock = load_stock(tiny("sd"), [(adapter("sd"), 1)])
        failing = pool.submit(server.post, model="other", n=2)
        for seed, image in enumerate(pool.map(lambda seed: server.image(model="ink", seed=seed), range(4))):
            assert difference(image, draw(stock, "a fox", seed)) <= 1
        assert failing.result().status_code == 400
        stalled = socket.create_connection(("127.0.0.1", server.port))
        stalled.sendall(b"POST /v1/images/generations HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        with server.drawing(num_inference_steps=30, n=2) as lines:
            terminate(server)
            assert sum(line == "event: image_generation.completed" for line in lines) == 2
        assert server.ranks.results(60) == [None] * 4
        stalled.close()


@slow
@pytest.mark.exhaustive
def test_ranks_idle_for_longer_than_the_timeout(tiny):
    with serving(tiny("sd"), "--split=tensor=2", "--size=32", "--steps=3", "--timeout=20", ranks=2) as server:
        time.sleep(22)
        assert difference(server.image(seed=1), draw(load_stock(tiny("sd")), "a fox")) <= 1


@slow
@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.exhaustive)])
def test_a_rank_that_is_gone_ends_the_idle_server(number, tiny):
    with serving(tiny("sd"), "--split=data=2", ranks=2) as server:
        first, second = server.ranks.processes
        os.kill(second.pid, number)
        first.join(60)
        assert first.exitcode == 1


@slow
@pytest.mark.exhaustive
def test_the_command_starts_ranks_and_stops_them(tiny):
    server = Server(free_port())
    process = spawn(
        "serve", tiny("sana"), "--devices=2", f"--port={server.port}", "--dtype=fp32", "--size=32", "--steps=3"
    )
    try:
        wait_until(lambda: server.is_up() or process.poll() is not None)
        assert difference(server.image(seed=1), draw(load_stock(tiny("sana")), "a fox")) <= 1
    finally:
        process.terminate()
        stdout, stderr = finish(process)
    assert (stdout, server.url in stderr) == ("generated 1 image(s)\n", True)


@slow
@pytest.mark.exhaustive
def test_two_torchrun_nodes(tiny):
    server, meeting = Server(free_port()), ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    words = "serve", tiny("flux"), "--split=stages=2", f"--port={server.port}", "--dtype=fp32", "--size=32", "--steps=3"
    launchers = (
        [sys.executable, "-m", "torch.distributed.run", *meeting, f"--node-rank={n}", "-m", "diffloom"]
        for n in range(2)
    )
    nodes = [spawn(*words, launcher=launcher) for launcher in launchers]
    try:
        wait_until(lambda: server.is_up() or any(node.poll() is not None for node in nodes))
        assert difference(server.image(seed=1), draw(load_stock(tiny("flux")), "a fox")) <= 1
    finally:
        for node in nodes:
            node.terminate()
        outputs = [node.communicate(timeout=120)[0] for node in nodes]
    assert outputs[0] == "generated 1 image(s)\n"
