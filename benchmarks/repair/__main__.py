"""python -m benchmarks.repair DATA [--parts harm noise dust blur fading]

DATA holds kodak12/, cbsd68/, levin09.npz and real/, as docs/results.md describes them.
"""

import argparse
from importlib import import_module
from pathlib import Path

PARTS = ("harm", "noise", "dust", "blur", "fading")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    print("| Of | Found | Target | Met |\n|---|---|---|---|")
    for part in arguments.parts:
        for row in import_module(f"benchmarks.repair.{part}").score(arguments.data.resolve()):
            met = "–" if row.met is None else "yes" if row.met else "**no**"
            print(f"| {row.subject} | {row.found} | {row.target} | {met} |", flush=True)


if __name__ == "__main__":
    main()
