"""32-bit words that hold several fields."""

from typing import NamedTuple


class BitField(NamedTuple):
    shift: int
    width: int
    largest: str  # the value that it must hold, in C++. The kernels compile only if that fits

    def of(self, word: int) -> int:
        return word >> self.shift & (1 << self.width) - 1


def _word(**fields: tuple[int, str]) -> dict[str, BitField]:
    """Lays fields out from the lowest bit, given each one's width and largest value."""
    word, shift = {}, 0
    for name, (width, largest) in fields.items():
        word[name] = BitField(shift, width, largest)
        shift += width
    return word


_CHOICES = "limit::MAX_TOKENS * limit::TOP_K"

# The top bit of each word stays clear: it marks an absent tag, or an address that leads nowhere.
WORDS = {
    # An output's place in the combine inbox, and the rank at the other end.
    "address": _word(PLACE=(20, f"{_CHOICES} - 1"), RANK=(11, "limit::WORLD_SIZE - 1")),
    # One line of a manifest.
    "entry": _word(TOKEN=(16, "limit::MAX_TOKENS - 1"), EXPERT=(15, "limit::NUM_EXPERTS - 1")),
    # Arrives with a dispatch, and gives the sizes of its manifest.
    "dispatch_tag": _word(ENTRIES=(18, _CHOICES), TOKENS=(13, "limit::MAX_TOKENS")),
    # Arrives with a combine. The serial names its dispatch, and may wrap around. QUANTIZED is a
    # place in COMBINE_QUANTS. For the last three see csrc/routing/combine_mode.h.
    "combine_tag": _word(
        SERIAL=(18, "0"),
        PAYLOAD=(2, "WEIGHT_GRADIENTS"),
        MERGING=(2, "AT_RELAYS"),
        QUANTIZED=(2, "2"),
        INPUT=(2, "SLOTS"),
        WITHHELD=(2, "EXPERTS_FAILED"),
        JOINT=(1, "1"),
        SMALL=(1, "1"),
        POLLED=(1, "1"),
    ),
    # Arrives with a put, above its tag. LAP tells it from the slot's last one. The others are the
    # lowest bits of how many calls the sender has received: of the put's kind, and of the other.
    # For PARITY see csrc/paths/relay.h. MISSING must be the highest; see csrc/sync/signals.h.
    "put_signal": _word(
        LAP=(2, "3"),
        PARITY=(1, "1"),
        SAME_KIND=(4, "4 * SLOTS"),
        OTHER_KIND=(21, "0"),
        MISSING=(3, "(1 << (CHUNKS - 1)) - 1"),
    ),
    # The options of a dispatch that all ranks must share. SLOT is 0, or 1 + the slot of rows in
    # place. OVERLAP is 0, or the number of a layer's micro-batch. REPEATS marks one that has the
    # routing of an earlier one. SCALES is 0, or the form of scales that no format defines.
    "signature": _word(
        FORMAT=(4, "FORMAT_COUNT - 1"),
        SCALES=(14, "0"),
        BY_RANK=(1, "1"),
        SLOT=(2, "SLOTS"),
        OVERLAP=(2, "SLOTS"),
        STEP=(2, "ROUND_STEP"),
        REPEATS=(1, "1"),
        PURPOSE=(3, "TURN"),
    ),
    # The note of a batch. TOKENS is the bound that all ranks share, or else the sender's own count.
    "batch_note": _word(
        TOKENS=(19, "MAX_BATCH_TOKENS"), BOUNDED=(1, "1"), REFUSAL=(2, "ROUTING_CHANGED")
    ),
}


def pack(word: str, **values: int) -> int:
    """One of `WORDS`, in which the other fields are zero."""
    return sum(value << WORDS[word][name].shift for name, value in values.items())
