"""Decoding rows of a weight."""

from torch import Tensor

from bitlathe.formats.panels import PANEL, Panels


def run_lookup(layout: Panels, buffer: Tensor, rows: Tensor | None, out: Tensor) -> None:
    if rows is None:
        out.copy_(layout.unpack(buffer).values())
        return
    panels, place = (rows // PANEL).unique(return_inverse=True)
    out.copy_(layout.unpack_panels(buffer, panels).values()[place * PANEL + rows % PANEL])
