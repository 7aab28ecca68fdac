"""Store a prior as a built-in one: python scripts/ship_prior.py MODEL FOLDER

Its weights are rounded to float16, which halves the file. They are float32 again once they are loaded. Its size, which
`sample` and `evaluate` take by default, is that of every edition, whatever patches it was last trained on.
"""

import argparse
from pathlib import Path

import pipeline

SIZE = 62, 62


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    prior = pipeline.load_prior(arguments.model)
    prior.card = prior.card.model_copy(update={"size": SIZE})
    prior.half().save(arguments.folder)


if __name__ == "__main__":
    main()
