"""The command's own launcher, torchrun and accelerate, with real processes and real faults."""

import shutil
import signal
import socket
import sys
import time

import psutil
import pytest

from support.commands import finish, spawn, succeed, wait_until
from support.runs import ADAPTER, SMALL, losses, metrics, train
from support.stock import difference, draw, load_stock

pytestmark = pytest.mark.slow
QUICK = ("--size=32", "--steps=3", "--seed=1", "--dtype=fp32", "--device=cpu")
SETTINGS = [f"{key}={value}" for key, value in SMALL.items()]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_node(node, port):
    options = ["--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, "-m", "diffloom"]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def busy(tiny, tmp_path):
    """Starts a two-rank job that would run for long, and returns once it has finished an image."""
    started = []

    def start(folder, *options):
        job = spawn("generate", tiny("flux"), "a fox", "-o", tmp_path / folder, "--count=100000", *QUICK, *options)
        started.append(job)
        wait_until(lambda: any(tmp_path.glob(f"{folder}/*.png")) or job.poll() is not None)
        return job, sorted(psutil.Process(job.pid).children(), key=lambda child: child.environ()["RANK"])

    yield start
    for job in started:
        job.kill()
        job.communicate()


def assert_ends_cleanly(job, ranks, code, message):
    _, stderr = finish(job, code)
    assert message in stderr
    assert "Traceback" not in stderr
    assert all(map(is_gone, ranks))


@pytest.mark.exhaustive
def test_a_killed_rank_ends_the_job_and_keeps_its_images(busy, tiny, tmp_path):
    job, ranks = busy("out", "--split=tensor=2")
    ranks[1].kill()
    assert_ends_cleanly(job, ranks, 1, "process 1 was killed by SIGKILL")
    assert difference(tmp_path / "out" / "00000.png", draw(load_stock(tiny("flux")), "a fox")) <= 1


@pytest.mark.exhaustive
def test_a_hung_rank_ends_the_job_at_the_timeout(busy):
    job, ranks = busy("out", "--split=tensor=2", "--timeout=20")
    ranks[1].suspend()
    assert "process 1 did not answer process 0 in time" in finish(job, 1)[1]
    assert all(map(is_gone, ranks))


@pytest.mark.exhaustive
def test_jobs_stay_on_loopback_side_by_side_and_end_with_their_launcher(busy):
    job, ranks = busy("first", "--split=tensor=2")
    processes = [psutil.Process(job.pid), *ranks]
    addresses = {
        each.laddr.ip for process in processes for each in process.net_connections() if each.status == "LISTEN"
    }
    assert addresses == {"127.0.0.1"}
    ranks[0].suspend()  # It keeps its sockets, and leaves the cores to the second job.
    second, its_ranks = busy("second", "--devices=2")
    assert len(its_ranks) == 2
    second.send_signal(signal.SIGINT)
    assert_ends_cleanly(second, its_ranks, 130, "stopped by SIGINT")
    ranks[0].resume()
    job.kill()
    wait_until(lambda: all(map(is_gone, ranks)), 10)


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [("memory", 1, "process 1 failed: MemoryError: out of memory"), ("input", 2, "bad file")],
)
def test_the_first_cause_is_reported(error, code, message):
    from diffloom import DiffloomError
    from diffloom.launch.supervisor import run_on_ranks

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(DiffloomError) as raised:
        run_on_ranks("support.faults:raise_on_the_second_rank", {"error": error}, 2, "cpu")
    assert (str(raised.value), raised.value.exit_code) == (message, code)
    assert signal.getsignal(signal.SIGINT) == handler


@pytest.mark.exhaustive
def test_two_machines_each_with_only_its_own_shards(tiny, tmp_path):
    succeed("shard", tiny("flux"), "--split=tensor=2", "-o", tmp_path / "all")
    port, nodes = free_port(), []
    for node in range(2):
        own = shutil.copytree(
            tmp_path / "all", tmp_path / f"node{node}", ignore=shutil.ignore_patterns(f"*tensor{1 - node}")
        )
        nodes.append(
            spawn("generate", own, "a fox", "-o", tmp_path / f"out{node}", *QUICK, launcher=torchrun_node(node, port))
        )
    for node in nodes:
        finish(node)
    assert difference(tmp_path / "out0" / "00000.png", draw(load_stock(tiny("flux")), "a fox")) <= 1
    assert not (tmp_path / "out1").exists()


@pytest.mark.exhaustive
def test_training_passes_between_launchers(tiny, photos, tmp_path):
    run = tmp_path / "run"
    command = ("train", tiny("sd"), photos, "-o", run, *SETTINGS)
    job = spawn(*command, "--devices=2", "steps=100000")
    wait_until(lambda: metrics(run) or job.poll() is not None)
    for number in (signal.SIGTERM, signal.SIGHUP):  # A second signal must not cut the save short.
        job.send_signal(number)
        time.sleep(0.01)
    assert "is saved, and the same command resumes" in finish(job, 143)[1]
    assert not (run / ADAPTER).exists()

    stopped, port = len(metrics(run)), free_port()
    for node in [
        spawn(*command, f"steps={stopped + 1}", "parallel=fsdp", launcher=torchrun_node(node, port))
        for node in range(2)
    ]:
        finish(node)
    # Without a GPU, accelerate starts several processes only in its multi-GPU mode, which is torchrun.
    accelerate = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    accelerate += [f"--main_process_port={free_port()}", "-m", "diffloom"]
    finish(spawn(*command, f"steps={stopped + 2}", "parallel=zero2", launcher=accelerate))

    assert [(row["parallel"], row["ranks"]) for row in metrics(run)[-3:]] == [("ddp", 2), ("fsdp", 2), ("zero2", 2)]
    train(tiny("sd"), photos, tmp_path / "one", steps=stopped + 2)
    assert losses(run) == pytest.approx(losses(tmp_path / "one"), rel=1e-3)
