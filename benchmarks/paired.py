"""Reports two ways of doing the same work, which were timed in pairs of rounds."""

import json
from pathlib import Path
from statistics import median


def report_pairs(
    model: str, work: str, speeds: dict[str, list[float]], of: str, to: str, target: float, file: Path | None
) -> None:
    """`speeds` has each way's tokens a second, by round. The ratio is that `of` one way `to` the other."""
    ratios = [one / other for one, other in zip(speeds[of], speeds[to], strict=True)]
    print(f"{model}, {work}; medians of {len(ratios)} pairs of rounds")
    for name, rounds in speeds.items():
        print(f"{name:<8}{median(rounds):>8.1f} tokens/s")
    print(f"ratio   {median(ratios):>8.3f} (from {min(ratios):.3f} to {max(ratios):.3f}; target {target})")
    if file:
        results = {"model": model, "tokens_per_second": speeds, "ratio": median(ratios)}
        file.write_text(json.dumps(results, indent=2) + "\n")
