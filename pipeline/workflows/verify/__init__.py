"""Check an archive's copies, and its originals, against the checksums that `restore` recorded."""

from pipeline.workflows.verify.job import VerifyConfig, verify

__all__ = ["VerifyConfig", "verify"]
