"""From `scorepipe JOB [CONFIG.yaml] [key=value …]` to a job's config, and from a config to text."""

from pipeline.configuration.arguments import overlaid, read_arguments
from pipeline.configuration.building import build_config
from pipeline.configuration.describing import describe_keys, to_arguments, to_yaml

__all__ = ["build_config", "describe_keys", "overlaid", "read_arguments", "to_arguments", "to_yaml"]
