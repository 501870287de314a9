"""What `bitlathe explain --profile` prints."""

from dataclasses import asdict
from typing import Any

from bitlathe.bench.formatting import number
from bitlathe.bench.peak import Peak
from bitlathe.bench.profile import Pass
from bitlathe.cli import output


def as_json(timed: Pass, peak: Peak) -> dict[str, Any]:
    steps = [
        asdict(step)
        | {"share_of_peak": step.operations / step.seconds / peak.operations_per_second}
        for step in timed.steps
    ]
    return {"seconds": timed.seconds, "steps": steps}


def show(name: str, timed: Pass, peak: Peak) -> None:
    """A line for each kind of step, the longest first."""
    total = sum(step.seconds for step in timed.steps)
    whole, parts = (number(seconds * 1e3) for seconds in (timed.seconds, total))
    output.show(f"\n{name.capitalize()}: {whole} ms; its {len(timed.steps)} steps take {parts} ms")
    output.show(
        _line("ms", "of time", "steps", "Gop/s", "of peak", "GB/s", "kernel, shape and problem")
    )
    for group in timed.alike():
        step, seconds = group[0], sum(step.seconds for step in group)
        rate, read = (len(group) * amount / seconds for amount in (step.operations, step.nbytes))
        speed = number(rate / 1e9), f"{rate / peak.operations_per_second:.0%}"
        output.show(
            _line(
                *(number(seconds * 1e3), f"{seconds / total:.1%}", str(len(group))),
                *(speed if rate else ("", "")),
                number(read / 1e9),
                f"{step.kernel}, {' x '.join(map(str, step.shape))}: {step.problem}".rstrip(": "),
            )
        )


def show_peak(peak: Peak) -> None:
    rates = (number(rate / 1e9) for rate in (peak.operations_per_second, peak.bytes_per_second))
    output.show("\nMeasured peak: {} Gop/s from registers, {} GB/s from memory".format(*rates))


def _line(*cells: str) -> str:
    *numbers, words = cells
    return f"{''.join(f'{cell:>8}' for cell in numbers)}  {words}"
