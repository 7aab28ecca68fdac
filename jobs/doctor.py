"""`scorepipe doctor`, for `ray job submit --working-dir . -- python jobs/doctor.py [CONFIG.yaml] [key=value …]`."""

import sys

from pipeline.cli import main

if __name__ == "__main__":
    sys.exit(main(["doctor", *sys.argv[1:]]))
