"""`scorepipe evaluate`, for `ray job submit --working-dir . -- python jobs/evaluate.py [CONFIG.yaml] [key=value …]`."""

from pipeline.cli import command

if __name__ == "__main__":
    command("evaluate")
