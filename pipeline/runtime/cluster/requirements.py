"""What a job needs to find on every node that works for it: its storage and its plugins."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import ray

from pipeline.data.storage.location import Location
from pipeline.errors import Refused

SHARED_STORAGE = "Use storage that all nodes share, or a URI such as s3://bucket/folder."


@dataclass(frozen=True)
class NodeRequirements:
    inputs: Mapping[str, Location] = field(default_factory=dict)
    """The places that the job reads, by the config key that names each."""
    outputs: Mapping[str, tuple[Location, Location]] = field(default_factory=dict)
    """Each folder, and a file that the driver has just written there. A node's own folder of that name lacks it."""
    plugins: tuple[str, ...] = ()

    def with_output(self, key: str, folder: Location, marker: Location) -> Self:
        return replace(self, outputs={**self.outputs, key: (folder, marker)})

    def check(self) -> None:
        """Refuse the job if the node that this runs on lacks any of them."""
        places = {key: (place, place) for key, place in self.inputs.items()} | dict(self.outputs)
        for key, (place, proof) in places.items():
            if not proof.exists():
                node = ray.util.get_node_ip_address()
                raise Refused(f"{key} is at {place}, which the node {node} does not see. {SHARED_STORAGE}")
        for name in self.plugins:
            if importlib.util.find_spec(name.partition(".")[0]) is None:
                node = ray.util.get_node_ip_address()
                raise Refused(f'plugins: the node {node} has no module "{name}". Ship it with --working-dir.')
