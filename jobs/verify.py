"""`scorepipe verify`, for `ray job submit --working-dir . -- python jobs/verify.py [CONFIG.yaml] [key=value …]`."""

from pipeline.cli import command

if __name__ == "__main__":
    command("verify")
