"""The files in `deploy/`: their commands, and their nginx in front of two real servers."""

import contextlib
import io
import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
import yaml
from PIL import Image

from diffloom.cli import main
from support.commands import wait_until
from support.servers import decoded, free_port, serving, terminate
from support.stock import difference

DEPLOY = Path(__file__).parents[2] / "deploy"
APP, KEY = "https://app.example.com", {"Authorization": "Bearer secret"}


def test_the_files_start_the_server_with_options_that_it_has():
    compose = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["first"]
    pod = next(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))["spec"]["template"]["spec"]
    [container] = pod["containers"]
    for file, words, mounts in (
        ("cpu", compose["command"], [each.split(":")[1] for each in compose["volumes"]]),
        ("cuda", container["args"], [each["mountPath"] for each in container["volumeMounts"]]),
    ):
        text = (DEPLOY / f"Dockerfile.{file}").read_text()
        _, command, *start = json.loads(re.search(r"ENTRYPOINT (.*)", text)[1])
        given = main.commands[command].make_context(command, [*start, *words]).params
        assert all(given[name].startswith(tuple(mounts)) for name in ("config", "keys", "files"))
        assert re.search(r"torch==\S+", text)[0] in (DEPLOY.parent / "requirements-dev.txt").read_text().split()
    probe = container["readinessProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] < given["drain"] < pod["terminationGracePeriodSeconds"]


@contextlib.contextmanager
def nginx(folder, ports):
    if not (program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
        pytest.skip("it needs nginx")
    text, port = (DEPLOY / "nginx.conf").read_text(), free_port()
    for name, own in zip(("first:8000", "second:8000", "8080"), (*ports, port), strict=True):
        text = text.replace(name, f"127.0.0.1:{own}")
    paths = "".join(
        f"{kind}_temp_path {folder}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    start = f"daemon off; master_process off; pid {folder}/pid; events {{}}"
    (folder / "nginx.conf").write_text(f"{start} http {{ access_log off; {paths}\n{text} }}")
    process = subprocess.Popen([program, "-c", folder / "nginx.conf", "-e", folder / "errors"])
    try:
        wait_until((folder / "pid").exists, 30)
        yield f"http://127.0.0.1:{port}/diffloom"
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
def test_two_replicas_behind_nginx(tmp_path):
    (tmp_path / "keys.txt").write_text("ana:secret\n")
    words = "--config", DEPLOY / "models.yaml", "--keys", tmp_path / "keys.txt", "--files", tmp_path / "files"
    words += "--root-path=/diffloom/", f"--allow-origin={APP}", "--drain=1", "--steps=4"
    with contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(serving(*words, headers=KEY)) for _ in range(2))
        url = stack.enter_context(nginx(tmp_path, (first.port, second.port)))
        http = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=120))
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0)

        assert httpx.get(url, follow_redirects=True, trust_env=False).url == f"{url}/"
        assert [http.get(path).status_code for path in ("/", "/page/app.js", "/v1/models")] == [200, 200, 401]

        result = client.images.generate(prompt="a fox", response_format="url", extra_body={"seed": 1})
        address = result.data[0].url
        assert address.startswith(f"{url}/v1/images/files/")
        expected = Image.open(io.BytesIO(http.get(address).content))
        assert [each.http.get(address.removeprefix(url)).status_code for each in (first, second)] == [200, 200]

        body = {"prompt": "a fox", "stream": True, "num_inference_steps": 200, "n": 8}
        with http.stream("POST", "/v1/images/generations", json=body, headers=KEY) as stream:
            lines = stream.iter_lines()
            assert next(lines).startswith(": progress")
            assert sum(each.metric("diffloom_pictures_drawing") for each in (first, second)) == 8

        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        for origin, is_allowed in ((APP, True), ("https://other.example.com", False)):
            before = http.options("/v1/images/generations", headers=asking | {"Origin": origin})
            answer = http.get("/v1/models", headers=KEY | {"Origin": origin})
            assert [each.headers.get("access-control-allow-origin") == origin for each in (before, answer)] == [
                is_allowed
            ] * 2
            assert answer.is_success == is_allowed
        assert http.get("/v1/models", headers=KEY | {"Origin": url.removesuffix("/diffloom")}).is_success

        def keep_drawing():
            images = []
            while first.ranks.processes[0].is_alive() or len(images) < 2:
                images.append(decoded(client.images.generate(prompt="a fox", extra_body={"seed": 1}).data[0].b64_json))
            return images

        with ThreadPoolExecutor(8) as pool:
            clients = [pool.submit(keep_drawing) for _ in range(8)]
            try:
                wait_until(lambda: first.metric("diffloom_pictures_total", outcome="drawn") > 8, 120)
            finally:
                terminate(first)
            wait_until(lambda: not first.is_up(), 60)
            assert all(difference(image, expected) <= 1 for each in clients for image in each.result())
        assert first.ranks.results(60) == [None]


@pytest.mark.slow
def test_a_draining_server_fails_its_probe_and_still_draws():
    with serving("starter", "--drain=600", "--steps=2") as server:
        terminate(server)
        wait_until(lambda: server.http.get("/health").status_code == 503, 60)
        assert server.post().status_code == 200
