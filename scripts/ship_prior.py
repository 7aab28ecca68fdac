"""Store a prior as a built-in one: python scripts/ship_prior.py MODEL FOLDER

Its weights are rounded to float16, which halves the file. They are float32 again once they are loaded.
"""

import argparse
from pathlib import Path

import pipeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    pipeline.load_prior(arguments.model).half().save(arguments.folder)


if __name__ == "__main__":
    main()
