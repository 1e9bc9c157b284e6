"""FM and DeepFM in PyTorch, tuned by hand: one table, updates of the batch's rows alone, and bfloat16 where it pays."""

from itertools import pairwise
from pathlib import Path

import torch
from jobs import Measurements
from processes import time_call
from results import CPU
from shapes import DIM, HIDDEN
from torch import nn

from peers.encoding import EncodedRows, encode_files

RATE, DECAY, TRIAL_STEPS = 1e-3, 0.99, 4
torch.set_flush_denormal(True)


class TrainingLoop:
    """The model `name` with row-wise RMSprop for its embeddings, and Adam for its other weights."""

    def __init__(self, name: str, sizes: list[int]) -> None:
        self.offsets = torch.tensor([0, *sizes[:-1]]).cumsum(0)
        self.table = 1e-3 * torch.randn(sum(sizes), DIM + 1)
        self.moments = torch.zeros(sum(sizes))  # RMSprop, with one second moment for each row.
        self.bias, self.network = torch.zeros(1, requires_grad=True), nn.Sequential()
        if name == "deepfm":
            for inputs, outputs in pairwise([len(sizes) * DIM, *HIDDEN]):
                self.network.extend([nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(True)])
            self.network.append(nn.Linear(HIDDEN[-1], 1))
        self.optimizer = torch.optim.Adam([self.bias, *self.network.parameters()], RATE, fused=True)

    def train(self, rows: EncodedRows, bfloat16: bool) -> None:
        """Runs one epoch."""
        for ids, labels in rows.iterate_batches():
            unique_ids, indices = torch.unique(ids + self.offsets, return_inverse=True)
            indices, old = indices.flatten(), self.table.index_select(0, unique_ids)
            # Gathered apart, so that both are contiguous and autograd has no slices to undo.
            weights = old[:, DIM].index_select(0, indices).view(ids.shape).requires_grad_()
            vectors = old[:, :DIM].contiguous().index_select(0, indices).view(*ids.shape, DIM).requires_grad_()
            self.optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(
                self._compute_logits(weights, vectors, bfloat16), labels
            ).backward()
            self.optimizer.step()
            vector_gradients = torch.zeros(len(unique_ids), DIM).index_add_(0, indices, vectors.grad.view(-1, DIM))
            weight_gradients = torch.zeros(len(unique_ids)).index_add_(0, indices, weights.grad.flatten())
            self._update_embeddings(unique_ids, old, torch.cat([vector_gradients, weight_gradients[:, None]], 1))

    def _compute_logits(self, weights: torch.Tensor, vectors: torch.Tensor, bfloat16: bool) -> torch.Tensor:
        flat = vectors.flatten(1)
        logits = self.bias + weights.sum(1) + (vectors.sum(1).square().sum(1) - flat.square().sum(1)) / 2
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            return logits + self.network(flat)[:, 0] if self.network else logits

    def _update_embeddings(self, unique_ids: torch.Tensor, old: torch.Tensor, gradient: torch.Tensor) -> None:
        moments = self.moments.index_select(0, unique_ids).lerp_(gradient.square().mean(1), 1 - DECAY)
        self.moments.index_copy_(0, unique_ids, moments)
        self.table.index_copy_(0, unique_ids, old.addcmul_(gradient, (moments + 1e-16).rsqrt()[:, None], value=-RATE))


def time_epoch(name: str, log: Path) -> Measurements:
    """Returns the rows a second of one epoch, in the faster of float32 and bfloat16."""
    [rows] = encode_files([log], min_count=2)
    loop = TrainingLoop(name, rows.sizes)

    def time_trial(bfloat16: bool) -> float:
        loop.train(rows.take_batches(1), bfloat16)  # The first step allocates.
        return time_call(loop.train, rows.take_batches(TRIAL_STEPS), bfloat16)

    # Without the CPU's own instructions bfloat16 is emulated, so slowly that even a trial would hurt.
    bfloat16 = min([False, True] if CPU == "bfloat16" and loop.network else [False], key=time_trial)
    return {"rows_per_second": len(rows.labels) / time_call(loop.train, rows, bfloat16), "bfloat16": float(bfloat16)}
