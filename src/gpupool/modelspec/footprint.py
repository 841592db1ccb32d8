"""The one rule for a model's need of memory: its weights, and the pages of one full context."""

from dataclasses import dataclass

PAGE_SIZE = 16  # tokens


@dataclass(frozen=True)
class Footprint:
    """A model at one quantisation and context. One that cannot be split has all its weights in the head."""

    layer_bytes: tuple[int, ...]
    head_bytes: int  # all that is outside the layers
    context: int  # tokens
    kv_values: int  # a token's keys and values in one layer
    width: int = 2  # bytes in one of those on a card. On a CPU they are float32
    whole_only: str | None = None  # why it cannot be split
    cpu_bytes: int | None = None  # of all the weights on a CPU, if it widens them to float32
    draft: "Footprint | None" = None  # of the model that drafts for it, which the head holds too

    # What its speed depends on.
    hidden: int = 0  # values in a token's state
    output_bytes: int = 0  # of the head's, those that each token reads
    active: float = 1.0  # the share of a layer's weights that a token reads: less with experts
    layer_flops: float = 0.0  # for one token in one layer's matrices

    @property
    def layers(self) -> int:
        return len(self.layer_bytes)

    def need(self, layers: range | None = None, on_card: bool = False) -> int:
        """Bytes, for these layers or else all. A range from 0 includes the head."""
        layers = range(self.layers) if layers is None else layers
        draft = self.draft.need(None, on_card) if self.draft and layers.start == 0 else 0
        return self.weights(layers, on_card) + len(layers) * self.page_bytes(on_card) + draft

    def weights(self, layers: range, on_card: bool = False) -> int:
        if self.cpu_bytes is not None and not on_card:
            return self.cpu_bytes
        return (self.head_bytes if layers.start == 0 else 0) + sum(
            self.layer_bytes[layers.start : layers.stop]
        )

    def page_bytes(self, on_card: bool) -> int:
        """Of one layer."""
        return (self.context + -self.context % PAGE_SIZE) * self.kv_values * (self.width if on_card else 4)
