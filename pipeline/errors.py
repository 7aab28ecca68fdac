"""The faults that a user can fix. Each message says what, where, and what to do."""


class Refused(Exception):
    """The job cannot run as asked. The command exits with 2."""

    exit_code = 2


class BadRow(ValueError):
    """One row or file cannot be used. It is reported by name, and the job goes on."""


class Stopped(Exception):
    """The job ended early for a known cause, such as a lost server or a loss that is not finite. It exits with 1."""
