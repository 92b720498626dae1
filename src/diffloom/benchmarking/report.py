"""A benchmark's results as text."""

from typing import Any

from diffloom.io.amounts import format_amount

_ROW = "  {:<16}{:>10}{:>9}{:>9}{:>11}{:>10}{:>9}"


def as_text(report: dict[str, Any]) -> str:
    """Format a benchmark's report: a line about the machine, and a table for each case."""
    tables = [f"{case_heading(case)}\n{case_table(case)}" for case in report["cases"]]
    return "\n\n".join([machine_line(report["machine"]), *tables])


def machine_line(machine: dict[str, Any]) -> str:
    return (
        f"{machine['name']} ({machine['device']}, {format_amount(machine['memory_bytes'])}), {machine['dtype']}, "
        f"measured peak {machine['peak_flops'] / 1e12:,.2f} TFLOP/s; "
        f"torch {machine['torch']}, diffusers {machine['diffusers']}"
    )


def case_heading(case: dict[str, Any]) -> str:
    subject = f"{case['part']}: {case['title']}, {case['width']}x{case['height']}"
    if case["frames"]:
        subject += f", {case['frames']} frame(s)"
    if case["part"] == "train":
        return f"{subject}; the time of a LoRA step"
    clients = f", {case['batch']} at once" if case["part"] == "serve" else ""
    return f"{subject}, {case['steps']} steps{clients}; the time of {'a video' if case['frames'] else 'an image'}"


def progress_line(side: dict[str, Any]) -> str:
    if side["status"] != "ok":
        return f"  {side['side']} {side['status']}: {side['reason']}"
    return "  {side} takes {seconds:.3f} s, and its first round ended after {first_seconds:.1f} s".format(**side)


def case_table(case: dict[str, Any]) -> str:
    lines = [_ROW.format("", "time", "speedup", "first", "memory", "error", "of peak")]
    lines += map(_row, case["sides"])
    lines += [f"  {side['side']}: {note}" for side in case["sides"] for note in side["notes"]]
    if case["reference_problem"]:
        lines.append(f"  the reference in {case['reference']} did not run: {case['reference_problem']}")
    return "\n".join(lines)


def _row(side: dict[str, Any]) -> str:
    if side["status"] != "ok":
        return f"  {side['side']:<16}{side['status']}: {side['reason']}"

    def cell(name: str, pattern: str) -> str:
        return "-" if side[name] is None else pattern.format(side[name])

    was_checked = side["flops"] is not None
    return _ROW.format(
        side["side"],
        cell("seconds", "{:.3f} s"),
        cell("speedup", "{:.2f}x"),
        cell("first_seconds", "{:.1f} s"),
        format_amount(side["peak_bytes"]) if side["peak_bytes"] else "-",
        "NaN" if was_checked and side["error"] is None else cell("error", "{:.1e}"),
        cell("share_of_peak", "{:.0%}"),
    )
