"""Decoding rows of a weight."""

import torch
from torch import Tensor

from bitlathe.formats.panels import PANEL, Panels


def run_lookup(layout: Panels, buffer: Tensor, rows: Tensor | None, out: Tensor) -> None:
    if rows is None:
        values = layout.unpack(buffer).values()
    else:
        panels, place = (rows // PANEL).unique(return_inverse=True)
        values = layout.unpack_panels(buffer, panels).values()[place * PANEL + rows % PANEL]
    if out.itemsize < values.itemsize:  # a grid may reach just past the largest half
        values.clamp_(torch.finfo(out.dtype).min, torch.finfo(out.dtype).max)
    out.copy_(values)
