"""`scorepipe export`, for `ray job submit --working-dir . -- python jobs/export.py [CONFIG.yaml] [key=value …]`."""

from pipeline.cli import command

if __name__ == "__main__":
    command("export")
