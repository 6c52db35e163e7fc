"""Run all benchmarks, or those that are named: python -m benchmarks [NAME ...]"""

import platform
import subprocess
import sys

from joblib import cpu_count

NAMES = ["dry_bean", "fashion_mnist", "fashion_path", "stacks", "linear", "kinds", "bias_variance"]
NAMES += ["uploads", "million_rows", "predictions", "interfaces", "cold_start"]
NAMES += ["load", "listing", "pages", "workers", "memory", "alternatives"]
NAMES += ["cnn", "images", "own_model"]

if __name__ == "__main__":
    print(f"{cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    for name in sys.argv[1:] or NAMES:
        # One process per benchmark, so that thread settings and memory use are isolated.
        subprocess.run(
            [sys.executable, "-u", "-c", f"from benchmarks.{name} import main; main()"], check=True
        )
