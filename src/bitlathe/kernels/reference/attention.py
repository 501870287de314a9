"""Attention over a paged cache, in plain PyTorch. It rounds only what it stores."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitlathe.formats.pages import PAGE, STRIP, TINY, Place, Run, Runs
from bitlathe.kernels.problems.attention import HIDING, AttentionProblem, Extras


@dataclass(frozen=True)
class ReferenceAttention:
    problem: AttentionProblem

    def store(self, key: Tensor, value: Tensor, runs: Runs, place: Place) -> None:
        layout, heads = self.problem.layout, key.shape[1]
        format, cell = layout.format, layout.format.cell
        keys = pad(_by_token(key).float(), (0, layout.key_columns - layout.depth))
        values = pad(_by_token(value).float(), (0, layout.value_columns - layout.value_depth))
        keys = keys if layout.rotation is None else layout.rotation.apply(keys)
        keys, key_scales = self._encoded(keys, format.key_norm)
        values, value_scales = self._encoded(values, format.value_norm)
        for run in runs.each:
            for token, position in enumerate(_positions(run).tolist(), run.first):
                number, row = divmod(position, PAGE)
                parts = layout.parts(run.table.pages[number, place.shelf], place.offset, heads)
                parts.keys[:, row // STRIP, row % STRIP] = keys[token].unflatten(1, (-1, cell))
                parts.values[:, row // cell, row % cell] = values[token]
                parts.key_scales[:, row] = key_scales[token]
                parts.value_scales[:, row] = value_scales[token]

    def attend(self, query: Tensor, runs: Runs, place: Place, extras: Extras, out: Tensor) -> None:
        scoring, group = self.problem.scoring, self.problem.group
        queries, results = _by_token(query).float(), _by_token(out).clone()
        for run in runs.each:
            tokens, own = slice(run.first, run.first + run.tokens), _positions(run)[:, None]
            first = max(run.position + 1 - scoring.window, 0) if scoring.window else 0
            stored = run.table.read(
                self.problem.layout, place, query.shape[1] // group, first, run.keys
            )
            keys, values = (x.repeat_interleave(group, 0) for x in stored)
            scores = queries[tokens].transpose(0, 1) @ keys.mT * scoring.scale
            if scoring.softcap:
                scores = scoring.softcap * (scores / scoring.softcap).tanh()
            if extras.mask is not None:
                mask = (
                    _by_token(extras.mask)[tokens, :, first : run.keys].transpose(0, 1).to(scores)
                )
                scores = torch.where(mask <= HIDING, mask, scores + mask)
            behind = own - torch.arange(first, run.keys)
            if scoring.causal:
                hidden = (behind < 0) | (behind >= (scoring.window or run.keys))
                scores.masked_fill_(hidden, -torch.inf)
            results[tokens] = (_weights(scores, extras.sinks) @ values).transpose(0, 1)
        out.copy_(results.unflatten(0, (len(out), -1)).transpose(1, 2))

    def _encoded(self, rows: Tensor, norm: float) -> tuple[Tensor, Tensor]:
        format = self.problem.layout.format
        if format.order is None:
            return rows, rows.new_ones(rows.shape[:-1])
        scales = (rows.norm(format.order, dim=-1).square() + TINY).sqrt() / norm
        scaled = rows / scales[..., None]
        return (scaled.round() if format.is_integer else scaled).to(format.dtype), scales


def _by_token(x: Tensor) -> Tensor:
    """`[tokens of the whole batch, heads, columns]`."""
    return x.transpose(1, 2).flatten(0, 1)


def _positions(run: Run) -> Tensor:
    return torch.arange(run.position, run.position + run.tokens)


def _weights(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """A query that sees no key weighs none, as in torch."""
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float()[:, None, None])
    return (scores - total).exp().masked_fill(total == -torch.inf, 0)
