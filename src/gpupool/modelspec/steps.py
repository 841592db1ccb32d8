"""The most tokens in a step, for the runtime that takes it and the planner that predicts it."""

# Enough to reach the device's peak, and few enough that streams go on beside a long prompt.
CPU_STEP_ROWS = 256
CARD_STEP_ROWS = 2048

STATE_BYTES = 4  # for each value in a hop, which never rounds
_RING_BYTES = 64 * 2**20  # in flight. All may wait for one link, whose queue loses what it cannot hold


def ring_step_rows(members: int, hidden_size: int) -> int:
    """Few even for a head on a card: a stream's token waits behind whole steps at each hop and CPU stage."""
    return max(min(CPU_STEP_ROWS, _RING_BYTES // (members * hidden_size * STATE_BYTES or 1)), 1)
