"""`scorepipe degrade`, for `ray job submit --working-dir . -- python jobs/degrade.py [CONFIG.yaml] [key=value …]`."""

from pipeline.cli import command

if __name__ == "__main__":
    command("degrade")
