"""The report of `diffloom doctor` as text. It holds no path or host name, so that it can go into a bug report."""

from typing import Any

_MARKS = {True: "ok", False: "FAILED", None: "skipped"}


def as_text(report: dict[str, Any]) -> str:
    """Format the doctor's report: the machine, its devices, and one line for each trial."""

    def listed(versions: dict[str, str | None]) -> str:
        return ", ".join(f"{name} {version or 'missing'}" for name, version in versions.items())

    devices = [
        f"{device['device']:<9} {device['name']}, {device['memory_bytes'] / 2**30:.1f} GiB, "
        f"native {' '.join(device['native_dtypes'])}, backend {device['backend'] or 'none'}"
        for device in report["devices"]
    ]
    lines = [
        f"system    {report['system']}",
        f"packages  {listed(report['packages'])}",
        f"extras    {listed(report['extras'])}",
        *devices,
        f"kernels   on the CPU, {report['cpu_kernels']}",
    ]
    if link := report["link"]:
        lines.append(
            f"link      a sum over {report['ranks']} processes takes {link['latency_seconds'] * 1000:.2f} ms, and a "
            f"large one moves {link['bytes_per_second'] / 1e9:.2f} GB/s"
        )
    lines.append(
        f"\nTiny models on {report['ranks']} {report['device']} device(s), compared with one CPU process in fp32:"
    )
    lines += [
        f"{_MARKS[trial['ok']]:<8}{trial['family']:<7} {trial['work']:<27}{trial['result']}"
        for trial in report["trials"]
    ]
    failed = sum(trial["ok"] is False for trial in report["trials"])
    lines.append(f"{failed} of {len(report['trials'])} trials failed" if failed else "No trial failed")
    return "\n".join(lines)
