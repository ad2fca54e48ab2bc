"""The benchmark's tables."""

import platform
import re
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from benchmarks.workloads import SUITES, WORKLOADS
from mappo.cli.terminal import table

Repeats = dict[str, list[dict[str, Any]]]  # by row, what each repeat measured

COLUMNS = {
    "steps_per_second": ("steps/s", "{:,.0f}"),
    "share": ("of matmul", "{:.1%}"),
    "matmul_gflops": ("GFLOP/s", "{:.0f}"),
    "collect_ms": ("collect ms", "{:.0f}"),
    "update_ms": ("update ms", "{:.0f}"),
    "launches": ("launches", "{:,.0f}"),
    "warm_up_seconds": ("warm-up s", "{:.1f}"),
    "peak_mib": ("peak MiB", "{:,.0f}"),
    "run_mib": ("run MiB", "{:,.0f}"),
    "threads": ("threads", "{:.0f}"),
    "weights": ("weights", "{:,.0f}"),
    "seconds": ("seconds", "{:.1f}"),
    "steps": ("steps", "{:,.0f}"),
    "act_us": ("act us", "{:.0f}"),
    "bare_us": ("bare us", "{:.1f}"),
    "ratio": ("time ratio", "{:.2f}"),
}


def medians(repeats: Repeats) -> dict[str, dict[str, float]]:
    return {
        name: {key: median(run[key] for run in runs) for key in COLUMNS if key in runs[0]}
        for name, runs in repeats.items()
    }


def figures(repeats: Repeats) -> str:
    rows = medians(repeats)
    keys = [key for key in COLUMNS if any(key in found for found in rows.values())]
    cells = [
        [name, *(COLUMNS[key][1].format(found[key]) if key in found else "" for key in keys)]
        for name, found in rows.items()
    ]
    return table([["workload", *(COLUMNS[key][0] for key in keys)], *cells], indent=0)


def comparison(repeats: Repeats, workloads: list[str], rival: str) -> str:
    """How many times as fast the working tree is as a commit or a peer, repeat by repeat."""
    rows = [[f"against {rival}", "by", "times as fast", "range"]]
    gains = {}
    for name in workloads:
        if f"{name} {rival}" in repeats:
            key = WORKLOADS[name].figure
            pairs = zip(repeats[name], repeats[f"{name} {rival}"], strict=True)
            ratios = [ours[key] / theirs[key] for ours, theirs in pairs]
            if key != "steps_per_second":  # the others are times
                ratios = [1 / ratio for ratio in ratios]
            gains[name] = median(ratios)
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            rows.append([name, COLUMNS[key][0], f"{gains[name]:.2f}", spread])
    suites = {suite: names for suite, names in SUITES.items() if set(names) < gains.keys()}
    for suite, names in (suites | {"all": list(gains)}).items():
        if len(names) > 1:
            mean = geometric_mean(gains[name] for name in names)
            rows.append([f"geometric mean of {suite}", "", f"{mean:.2f}", ""])
    return table(rows, indent=0)


def cpu_name() -> str:
    """With its family and model, since a virtual machine may only say "AMD EPYC"."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    found = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", text, re.MULTILINE))
    if len(found) < 3:
        return platform.processor() or platform.machine()
    return f"{found['model name']} (family {found['cpu family']}, model {found['model']})"
