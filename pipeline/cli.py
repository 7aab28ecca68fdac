"""Arguments in, exit code out."""

import argparse
import gc
import io
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NoReturn

import pipeline
from pipeline.errors import Refused, Stopped
from pipeline.version import __version__

JOBS = {
    "train": "Fit a prior to images, and register it.",
    "sample": "Generate images from a prior.",
    "degrade": "Turn clean images into measurements.",
    "compare": "Try several settings of restore on a sample of its input, side by side.",
    "restore": "Restore an archive of image files, or reconstruct images from measurements.",
    "verify": "Check an archive's copies and originals against their checksums.",
    "evaluate": "Score a prior on held-out images.",
    "retrain": "Train a challenger, and promote it if it is better than the champion.",
    "promote": "Move the alias champion by hand.",
    "export": "Write a prior to a folder.",
    "doctor": "Check a cluster's nodes, GPUs, storage and MLflow.",
    "demo": "Train, degrade and restore, on photographs that are installed already.",
}
EXAMPLES = {
    "train": "input=photos name=mine size=32 steps=3000",
    "sample": "model=models:/mine@champion output=samples count=64",
    "degrade": "input=photos output=measurements size=32",
    "compare": "input=scans output=trial try.strength=[0.5,1,2]",
    "restore": "input=scans output=restored strength=1 limit=20",
    "verify": "output=restored input=scans",
    "evaluate": "model=models:/mine@champion input=held-out output=scores",
    "retrain": "input=photos name=nightly size=32 steps=3000",
    "promote": "model=models:/mine@previous",
    "export": "model=models:/mine@champion output=my-prior",
    "doctor": "storage=s3://my-bucket/checkpoints",
    "demo": "output=scorepipe-demo",
}
"""A job's `--help` starts with its example, and then with the keys in that."""
RUNNING = (
    *("engine", "workers", "device", "precision", "autoscale", "worker_cores"),
    *("plugins", "max_failed_rows", "seed", "verbose"),
)
DONE, FAILED, REFUSED = 0, 1, Refused.exit_code


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refused(f"{message}. Settings are written key=value; --help lists them.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="scorepipe",
        usage="scorepipe JOB [CONFIG.yaml] [key=value …] [--dry-run]",
        description="jobs:\n" + "\n".join(f"  {job:<10}{about}" for job, about in JOBS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("job", nargs="?", choices=JOBS, metavar="JOB", help=argparse.SUPPRESS)
    parser.add_argument("settings", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-h", "--help", action="store_true", help="after a job: list its keys")
    parser.add_argument(
        "--dry-run", action="store_true", help="check that the input exists, and print the config and the plan"
    )
    parser.add_argument("--version", action="version", version=f"scorepipe {__version__}")
    return parser


def job_help(job: str) -> str:
    from pipeline.configuration import describe_keys

    needed = [setting.partition("=")[0].partition(".")[0] for setting in EXAMPLES[job].split()]
    groups = {"The keys that most people need": needed, "Where and how it runs": RUNNING}
    return (
        f"{JOBS[job]} For example:\n\n  scorepipe {job} {EXAMPLES[job]}\n\n"
        f"usage: scorepipe {job} [CONFIG.yaml] [key=value …] [--dry-run]\n\n"
        + describe_keys(getattr(pipeline, f"{job.title()}Config"), groups)
    )


def _run(options: argparse.Namespace, after_imports: Callable[[], None]) -> int:
    # A job imports torch, which takes seconds that `scorepipe --help` need not wait for.
    from pipeline.configuration import build_config, read_arguments, to_yaml
    from pipeline.runtime.console import log, silent_process
    from pipeline.runtime.plugins import import_plugins

    values = read_arguments(options.settings)
    import_plugins(values.get("plugins", []))
    if options.help:
        log(job_help(options.job), sys.stdout)
        return DONE
    config = build_config(getattr(pipeline, f"{options.job.title()}Config"), values)
    options.verbose = config.verbose
    with nullcontext() if config.verbose else silent_process():
        if options.dry_run:
            config.check_inputs()
            print(f"{to_yaml(config.recorded())}# Resources: {config.describe_plan()}")
            return DONE
        job = getattr(pipeline, options.job)
        after_imports()
        summary = job(config)
    log(str(summary), sys.stdout)
    return summary.exit_code


def main(arguments: Sequence[str] | None = None, after_imports: Callable[[], None] = lambda: None) -> int:
    options = argparse.Namespace(verbose=False)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        parser = _parser()
        parser.parse_intermixed_args(arguments, options)
        if options.job is None:
            parser.print_help()
            return DONE if options.help else REFUSED
        return _run(options, after_imports)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to go on.", file=sys.stderr)
        return FAILED
    except Exception as error:
        # Through `log`, since a library's error may repeat a URI with its password.
        from pipeline.runtime.console import log

        foreseen = isinstance(error, Refused | Stopped | OSError)
        if options.verbose or not foreseen:
            log(traceback.format_exc().rstrip())
        storage = ". What was finished is kept: fix the storage, and run the job again"
        if foreseen:
            log(f"error: {str(error).rstrip('.')}{storage}." if isinstance(error, OSError) else f"error: {error}")
        return REFUSED if isinstance(error, Refused) else FAILED


def command(*job: str) -> NoReturn:
    """`main` as a whole process."""
    # Importing torch makes a million objects that stay. Python would search them for garbage again and again, and
    # once more at exit, which takes a third of a short job's time.
    gc.disable()
    code = main([*job, *sys.argv[1:]], after_imports=_collect_only_new_garbage)
    gc.freeze()
    sys.exit(code)


def _collect_only_new_garbage() -> None:
    gc.freeze()
    gc.enable()
