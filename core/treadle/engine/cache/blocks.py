"""Hands out cache blocks, and remembers which prefixes the full ones hold."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

_FEWEST_WORTH_COPYING = 4


@dataclass(eq=False, slots=True, weakref_slot=True)
class Prefix:
    """A node in the tree of cached prefixes. Keys are the tokens themselves, so none collide."""

    block: int = -1
    key: bytes = b""
    parent: "Prefix | None" = None
    children: "dict[bytes, Prefix]" = field(default_factory=dict)


class BlockPool:
    def __init__(self, blocks: int, block_size: int) -> None:
        self.block_size = block_size
        # A tree for each salt. Its root lives for as long as a block or a sequence refers to it.
        self._roots: WeakValueDictionary[str | None, Prefix] = WeakValueDictionary()
        self._users = [0] * blocks
        self._prefixes: dict[int, Prefix] = {}
        # A stack, so that memory is reused before more of it is touched.
        self._blank = list(reversed(range(blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def root(self, salt: str | None) -> Prefix:
        return self._roots.setdefault(salt, Prefix())

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            evicted = self._prefixes.pop(block)
            if evicted.parent:
                del evicted.parent.children[evicted.key]
            evicted.parent = None
        self._users[block] = 1
        return block

    def is_idle(self, block: int) -> bool:
        return block in self._idle

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._users[block] += 1

    def release(self, blocks: list[int]) -> None:
        # Last block first: a prefix is then evicted from its end, and its start stays useful.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] > 0:
                continue
            if block in self._prefixes:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def remember(self, parent: Prefix, tokens: "array[int]", block: int) -> Prefix:
        """Record that `block` holds these tokens after `parent`, unless another already does."""
        key = tokens.tobytes()
        if key not in parent.children:
            parent.children[key] = self._prefixes[block] = Prefix(block, key, parent)
        return parent.children[key]

    def match(self, root: Prefix, tokens: "array[int]") -> list[Prefix]:
        """The cached blocks that these tokens begin with."""
        path, node = [], root
        for start in range(0, len(tokens), self.block_size):
            child = node.children.get(tokens[start : start + self.block_size].tobytes())
            if child is None:
                break
            path.append(node := child)
        return path

    def match_part(self, parent: Prefix, tokens: "array[int]") -> tuple[int, int]:
        """The block after `parent` that begins with most of these tokens, and with how many."""
        best, candidates = (-1, 0), list(parent.children.values())
        for length in range(_FEWEST_WORTH_COPYING, len(tokens) + 1):
            start = tokens[:length].tobytes()
            candidates = [child for child in candidates if child.key.startswith(start)]
            if not candidates:
                break
            best = candidates[0].block, length
        return best
