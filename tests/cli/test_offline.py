"""A job whose files are all local makes no network request, though nothing tells the libraries to stay offline."""

import http.server
import sys
import threading
from importlib import metadata
from pathlib import Path

import pytest

import diffloom
from support.containers import run_program

pytestmark = pytest.mark.slow

# bitsandbytes asks the Hub only on a CPU with AVX-512 BF16, so it is told that this is one while it is imported.
# Any address but the mock Hub's is refused before it is looked up, and printed.
PRELUDE = """
import importlib.machinery, os, sys

class Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        real = module.has_avx512bf16
        module.has_avx512bf16 = lambda: sys._getframe(1).f_code.co_name == "<module>" or real()

class Finder:
    def find_spec(self, name, path, target=None):
        if name == "bitsandbytes.functional":
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            spec.loader = Loader(name, spec.origin)
            return spec

def guard(event, arguments):
    address = {"socket.connect": arguments[1:2], "socket.getaddrinfo": [arguments[:2]]}.get(event)
    if address and address[0] != ("127.0.0.1", int(os.environ["HF_ENDPOINT"].rpartition(":")[2])):
        print("refused", address[0])
        raise OSError("this test has no network")

sys.meta_path.insert(0, Finder())
sys.addaudithook(guard)
"""
JOBS = {
    "command": """
from diffloom.cli import main
from diffloom.runtime.importing import claim_process
claim_process()
model, photos, run = sys.argv[1:]
main(["train", model, photos, "-o", run, "steps=1", "resolution=32", "optimizer.name=adamw8bit", "quantize=nf4"],
     standalone_mode=False)
main(["generate", model, "a fox", "-o", run + "-images", "--size=32", "--steps=1", "--quantize=nf4", "--lora", run],
     standalone_mode=False)
""",
    "python": """
import diffloom
model, photos, run = sys.argv[1:]
diffloom.load(model, quantize="nf4")("a fox", width=32, height=32, num_inference_steps=1)
diffloom.train(model, photos, run, steps=1, resolution=32, optimizer={"name": "adamw8bit"}, quantize="nf4")
""",
}
AFTERWARDS = """
assert sys.modules["bitsandbytes.backends.cpu.ops"].gemm_4bit_forward_kernel is None
assert sys.modules.get("kernels", True) is not None
"""


@pytest.fixture
def requests_of(tmp_path):
    """Runs a program beside a mock Hub, and returns the paths that it asked for and the addresses that it tried."""
    asked = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()

        def run(program, *arguments):
            variables = {
                "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
                "HF_HOME": tmp_path / "hub",
                "HF_HUB_OFFLINE": None,
                "NO_PROXY": "127.0.0.1",
                "PYTHONPATH": Path(diffloom.__file__).parents[1],
            }
            printed = run_program(sys.executable, PRELUDE + program, *arguments, **variables).stdout
            return asked + [line for line in printed.splitlines() if line.startswith("refused")]

        yield run
        hub.shutdown()


@pytest.mark.skipif(not [*metadata.distributions(name="kernels")], reason="bitsandbytes asks through kernels")
def test_the_mock_notices_bitsandbytes_asking_for_its_kernel(requests_of):
    assert any("kernels-community" in path for path in requests_of("import bitsandbytes"))


@pytest.mark.parametrize("interface", ["python", pytest.param("command", marks=pytest.mark.exhaustive)])
def test_a_local_job_makes_no_request(interface, requests_of, tiny, photos, tmp_path):
    assert requests_of(JOBS[interface] + AFTERWARDS, tiny("flux"), photos, tmp_path / "run") == []
    assert (tmp_path / "run" / "metrics.jsonl").is_file()
