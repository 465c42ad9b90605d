"""A model of PyTorch's caching allocator: best fit in segments that are split and merged."""

from dataclasses import dataclass, field

MIB = 2**20


@dataclass(eq=False)
class Block:
    size: int
    segment: list  # its blocks, in order
    used: bool = False


@dataclass(eq=False)
class Pool:
    """Each stream and each graph has one. A graph's is `held`: its free segments cannot be given
    back while the graph lives.
    """

    held: bool = False
    small: list = field(default_factory=list)  # segments for blocks of up to 1 MiB
    large: list = field(default_factory=list)

    def allocate(self, size):
        size = _rounded(size, 512)
        segments = self.small if size <= MIB else self.large
        fitting = (b for blocks in segments for b in blocks if not b.used and b.size >= size)
        block = min(fitting, key=lambda block: block.size, default=None)
        if block is None:
            segments.append(segment := [])
            segment.append(block := Block(_segment_size(size), segment))
        spare = block.size - size
        if spare > (0 if size <= MIB else MIB):
            block.segment.insert(block.segment.index(block) + 1, Block(spare, block.segment))
            block.size = size
        block.used = True
        return block

    def needed(self):
        """The bytes that could not be given back if memory ran short."""
        segments = (s for s in self.small + self.large if self.held or len(s) > 1 or s[0].used)
        return sum(block.size for segment in segments for block in segment)

    def empty_cache(self):
        for segments in (self.small, self.large) if not self.held else ():
            segments[:] = [s for s in segments if len(s) > 1 or s[0].used]


def free(block):
    block.used, blocks = False, block.segment
    place = blocks.index(block)
    if place + 1 < len(blocks) and not blocks[place + 1].used:
        block.size += blocks.pop(place + 1).size
    if place and not blocks[place - 1].used:
        blocks[place - 1].size += blocks.pop(place).size


def _segment_size(size):
    return 2 * MIB if size <= MIB else 20 * MIB if size < 10 * MIB else _rounded(size, 2 * MIB)


def _rounded(size, unit):
    return -(-size // unit) * unit
