"""The shuffled order of the training examples, in which any position can be looked up without shuffling them all."""

import numpy as np

SECTION_EXAMPLES, LEAST_SECTION_CHUNKS = 2**16, 256
MIXED_CHUNKS = 8


class ExampleOrder:
    """An endless sequence of epochs, each with every image `repeats` times.

    The chunks (files, row groups or runs of a tar) are dealt at random into sections, once. An epoch takes the
    sections in a new order and shuffles each by itself, so a lookup shuffles only the sections that it falls into.
    Within a section, chunks are shuffled, and then examples within windows of chunks, so that the `window` examples
    of a block read few row groups.
    """

    def __init__(self, chunk: np.ndarray, chunks: int, repeats: int, window: int, seed: int, sectioned: bool) -> None:
        """`chunk` gives each image's chunk. Without `sectioned`, the whole dataset is one section."""
        self._repeats, self._window, self._seed, self._chunks = repeats, window, seed, chunks
        self._sections = max(1, min(len(chunk) * repeats // SECTION_EXAMPLES, chunks // LEAST_SECTION_CHUNKS))
        if sectioned and self._sections > 1:
            chunk = np.random.default_rng(seed).permutation(chunks)[chunk]
        else:
            self._sections = 1
        within, section = np.divmod(chunk, self._sections)
        self._images = np.argsort(section, kind="stable")
        self._chunk_within_section = within[self._images].astype(np.int32)
        self._sizes = np.bincount(section, minlength=self._sections)
        self._ends = self._sizes.cumsum()

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The image at each position, and two uniform numbers that say where in the image a patch is cut."""
        epochs, offsets = np.divmod(positions, len(self._images) * self._repeats)
        images, corners = np.empty(len(positions), np.int64), np.empty((len(positions), 2))
        for epoch in map(int, np.unique(epochs)):
            places = np.flatnonzero(epochs == epoch)
            sections = np.random.default_rng([self._seed, epoch, 1]).permutation(self._sections)
            sizes = self._sizes[sections] * self._repeats
            ends = sizes.cumsum()
            turns = ends.searchsorted(offsets[places], side="right")
            for turn in np.unique(turns):
                here = places[turns == turn]
                within = offsets[here] - (ends[turn] - sizes[turn])
                images[here], corners[here] = (each[within] for each in self._shuffled(epoch, int(sections[turn])))
        return images, corners

    def _shuffled(self, epoch: int, section: int) -> tuple[np.ndarray, np.ndarray]:
        # Checkpoints of format 1 resume in the order of a single section, so these draws must stay as they are.
        generator = np.random.default_rng([self._seed, epoch, *([2, section] if self._sections > 1 else [])])
        examples = np.repeat(np.arange(self._ends[section] - self._sizes[section], self._ends[section]), self._repeats)
        turn = generator.permutation(-(-self._chunks // self._sections))[self._chunk_within_section[examples]]
        filled = (sizes := np.bincount(turn)).cumsum() - sizes
        window = np.minimum(filled // self._window, np.arange(len(sizes)) // MIXED_CHUNKS)
        shuffled = examples[np.argsort(window[turn] + generator.random(len(examples)))]
        return self._images[shuffled], generator.random((len(examples), 2))
