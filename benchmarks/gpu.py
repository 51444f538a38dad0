"""Run the tests and the dense benchmarks on a GPU. Without one, rehearse both on the CPU.

Other arguments go to `python -m benchmarks`. It runs from the checkout, without installing.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--output", default="gpu.md", help="where to write the table")
    options, rest = parser.parse_known_args()
    paths = os.pathsep.join(
        filter(None, [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")])
    )
    environment = os.environ | {"PYTHONPATH": paths, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    def start(*arguments, **more):
        return subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, **more)

    probe = start(
        "-c",
        "from benchmarks.harness import *; print(*gpu_libraries())",
        stdout=subprocess.PIPE,
        text=True,
    )
    found = probe.communicate()[0].split()
    names = {"cupy": "cupy", "jax": "jax-gpu,jax32-gpu"}
    backends = ",".join(names[library] for library in found) or "strict,cuda-source,jax32-jit"
    print(f"GPU libraries: {', '.join(found) or 'none, so this is a rehearsal'}", flush=True)

    failures = 0
    if not options.skip_tests:
        # The time goes into compiling, so each core takes a share of the tests.
        shares = min(os.cpu_count() or 1, 16)
        tests = [
            start("-m", "pytest", "-q", f"--backend={backends}", f"--share={i}/{shares}")
            for i in range(shares)
        ]
        failures = sum(process.wait() != 0 for process in tests)
    failures += start(
        "-m", "benchmarks", "device", f"--output={Path(options.output).resolve()}", *rest
    ).wait()
    sys.exit(failures)


if __name__ == "__main__":
    main()
