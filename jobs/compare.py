"""`scorepipe compare`, for `ray job submit --working-dir . -- python jobs/compare.py [CONFIG.yaml] [key=value …]`."""

from pipeline.cli import command

if __name__ == "__main__":
    command("compare")
