def install(most_blocks: int, most_stacks: int, /) -> int:
    """Patch torch, unless it is patched already, and give the clock. Raises RuntimeError with the cause."""

def remove() -> None:
    """Undo the patch and forget everything."""

def advance(clock: int, /) -> tuple[int, int]:
    """Set the clock that new blocks are stamped with. Gives live bytes and their peak since the last
    call, or -1 for both once a block was lost."""

def live_bytes() -> int | None:
    """Bytes in live blocks that were born under the hook."""

def counts() -> dict[str, int]:
    """`allocations`, `frees`, and for want of room `lost_blocks`, `lost_events` and `stacks_ran_out`."""

def sample_stacks(one_in: int, /) -> None:
    """Give a stack to one in so many blocks under 64 KiB: a power of two."""

def find(address: int, /) -> tuple[int, int, int] | None:
    """Size, stack number and clock of the live block that starts there."""

def frame(stack: int, /) -> tuple[int, str, int, str]:
    """The number of the rest of a stack, and the file, line and function of its innermost frame."""

def blocks(most: int, /) -> tuple[bytes, int] | None:
    """The live blocks as `BLOCK` records, and how many events in the log came before that moment.
    None if there are more than `most`."""

def trace(limit: int, /) -> None:
    """Begin to log events, with room for `limit` between drains, or end with 0."""

def drain(zero: int, most: int = ..., /) -> tuple[bytes, list[int]]:
    """Take events from the log, as `EVENT` records, and the stack numbers that their `stack` is a place
    in. `zero` is the clock of step 0."""

def on_collection(phase: str, info: dict[str, int]) -> None:
    """For `gc.callbacks`."""

def collections() -> list[tuple[int, int]]:
    """The clock and the tensor bytes freed, for each collection since the last call that freed 16 KiB."""

def write_if_marked(descriptor: int, mark: int, data: bytes, offset: int) -> int:
    """As in `system.descriptors`."""
