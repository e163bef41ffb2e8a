"""A run or a model -> a q8_0 GGUF, by `minitune export` and by llama.cpp's own converter: time, memory, and tensors.

python benchmarks/gguf_export.py runs/quickstart --converter llama.cpp/convert_hf_to_gguf.py

The converter reads only a merged folder, so a run is first exported to one, and that is part of its time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

EXPORT = [sys.executable, "-m", "minitune", "export"]


def measure(*commands: list[str]) -> tuple[float, float]:
    """Seconds in all, and the peak resident GiB of the largest process."""
    started = time.monotonic()
    peak = 0
    for command in commands:
        process = subprocess.Popen(command)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(command)} failed.")
        peak = max(peak, usage.ru_maxrss)
    return time.monotonic() - started, peak / 2**20


def compare_tensors(ours: Path, theirs: Path) -> str:
    expected = {tensor.name: tensor for tensor in gguf.GGUFReader(theirs).tensors}
    found = {tensor.name: tensor for tensor in gguf.GGUFReader(ours).tensors}
    same = sum(name in found and np.array_equal(tensor.data, found[name].data) for name, tensor in expected.items())
    return f"{same} of the converter's {len(expected)} tensors are in minitune's {len(found)}, byte for byte."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="a run's folder, or a model's")
    parser.add_argument("--converter", required=True, help="convert_hf_to_gguf.py, in llama.cpp's source")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        ours, theirs, merged = (Path(name) / part for part in ("ours.gguf", "theirs.gguf", "merged"))
        is_run = (Path(args.run) / "run.json").exists()
        merge = [[*EXPORT, args.run, "model.dtype=fp32", "--to", str(merged)]] if is_run else []
        convert = [sys.executable, args.converter, str(merged) if is_run else args.run, "--outtype", "q8_0"]
        export = [*EXPORT, args.run, "--to", str(ours), "--overwrite"]
        rows = {
            "llama.cpp's converter": measure(*merge, [*convert, "--outfile", str(theirs)]),
            "minitune, `--no-check`": measure([*export, "--no-check"]),
            "minitune, with its check": measure(export),
        }
        tensors = compare_tensors(ours, theirs)

    peer_seconds, peer_peak = next(iter(rows.values()))
    print("| | Seconds | Peak memory, GiB |\n| --- | --- | --- |")
    for label, (seconds, peak) in rows.items():
        print(f"| {label} | {seconds:.0f}, {seconds / peer_seconds:.0%} | {peak:.2f}, {peak / peer_peak:.0%} |")
    print(tensors)


if __name__ == "__main__":
    main()
