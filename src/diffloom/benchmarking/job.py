"""`diffloom benchmark`: timing each implementation on each workload in a new process, and logging the results.

A case is one task on one model, and a side is one implementation of it. This module imports no torch.
"""

import os
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from diffloom.benchmarking import report
from diffloom.benchmarking.options import BenchmarkOptions, Case, SideResult
from diffloom.benchmarking.worker import Workers
from diffloom.errors import DiffloomError, InputError, as_flag, describe
from diffloom.io.logs import log

_CORES_FOR_IMPORTING_AHEAD = 8


def benchmark(options: BenchmarkOptions) -> dict[str, Any]:
    """Run the benchmark and return its report, which is `ok` unless one of diffloom's own runs failed."""
    if options.profile:
        options.profile.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="diffloom-") as scratch, Workers() as workers:
        machine, cases = workers.run("diffloom.benchmarking.cases:prepare", options, Path(scratch))
        log.info("%s", report.machine_line(machine))
        workers.imports_ahead = machine["device"] != "cpu" and (os.cpu_count() or 1) >= _CORES_FOR_IMPORTING_AHEAD
        results = [_run_case(case, options, workers, machine["peak_flops"]) for case in cases]
    own = [side for case in results for side in case["sides"] if side["side"].startswith("diffloom")]
    return {"ok": all(side["status"] != "failed" for side in own), "machine": machine, "cases": results}


def _run_case(case: Case, options: BenchmarkOptions, workers: Workers, peak_flops: float) -> dict[str, Any]:
    """Time every implementation on one workload, measure their numerical errors, and return that part of the report."""
    started = time.perf_counter()
    described = {name: value for name, value in vars(case).items() if name not in ("model", "device", "dtype")}
    log.info("%s", report.case_heading(described))
    with tempfile.TemporaryDirectory(prefix="diffloom-") as name:
        scratch = Path(name)
        results = []
        for side in options.sides_of(case.part):
            results.append(_run_side(case, side, options, workers, scratch))
            log.info("%s", report.progress_line(asdict(results[-1])))
        measured = [result for result in results if result.status == "ok"]
        _add_speedups(measured)
        problem = _add_errors_and_shares(case, measured, workers, scratch, peak_flops) if measured else None
    outcome = described | {
        "reference": "fp64" if case.dtype == "fp32" else "fp32",
        "reference_problem": problem,
        "sides": [asdict(result) for result in results],
        "seconds": time.perf_counter() - started,
    }
    log.info("%s", report.case_table(outcome))
    return outcome


def _run_side(case: Case, side: str, options: BenchmarkOptions, workers: Workers, scratch: Path) -> SideResult:
    if case.why_skipped:
        return SideResult(side, "skipped", case.why_skipped)
    profile = options.profile / f"{case.part}-{case.name}-{side}.txt" if options.profile else None
    try:
        return workers.run("diffloom.benchmarking.sides:measure", case, side, scratch / side, profile)
    except InputError as error:
        return SideResult(side, "skipped", describe(error, as_flag))
    except DiffloomError as error:
        return SideResult(side, "failed", str(error))


def _add_speedups(results: list[SideResult]) -> None:
    """Set each result's speedup over the fastest baseline, such as stock diffusers."""
    baselines = [result.seconds for result in results if result.seconds and not result.side.startswith("diffloom")]
    for result in results:
        if baselines and result.seconds:
            result.speedup = min(baselines) / result.seconds


def _add_errors_and_shares(
    case: Case, results: list[SideResult], workers: Workers, scratch: Path, peak_flops: float
) -> str | None:
    """Fill in each result's numerical error, its FLOPs, and the share of the device's peak FLOP/s that it reached.

    These come from repeating its recorded denoiser call in higher precision. If that could not run, return the reason.
    """
    folders = {result.side: scratch / result.side for result in results}
    try:
        checked = workers.run("diffloom.benchmarking.reference:check_calls", case, folders)
    except DiffloomError as error:
        return describe(error, as_flag)
    for result in results:
        assert result.denoiser_calls and result.seconds
        result.error, flops_a_call = checked[result.side]
        result.flops = flops_a_call * result.denoiser_calls
        result.share_of_peak = result.flops / result.seconds / peak_flops
    return None
