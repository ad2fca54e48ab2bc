"""The fast path of `scan` for a GRU: in place, with a hand-written backward pass.

With h the memory before a step, torch's GRU is
    r, z = sigmoid(W_rz x + U_rz h + b)      q = U_n h + b_hn
    n = tanh(W_n x + b_in + r q)             h' = n + z (h - n)
Only the products with U and the gates stay inside the loop over time.
"""

from typing import Any

import torch
from torch import Tensor

from mappo.models.fused.gates import SHUT, plain_gradients, sigmoid_slope, tanh_slope, to_tanh
from mappo.models.replayable import replayable


@replayable
def gru_scan(
    cell: Any, x: Tensor, memory: Tensor, first: Tensor, active: Tensor
) -> tuple[Tensor, Tensor]:
    weights = (cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
    return _Scan.apply(cell, x, memory, first, active, *weights)


@replayable
class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, h, first, active, w, u, b_w, b_u = inputs
        steps, rows, size = len(x), *h.shape
        cut = 2 * size
        x = x.flatten(0, 1)
        keep = (~first).to(h.dtype)
        # An idle row has z = 1, which holds the memory and passes its gradient through.
        rz = torch.add(b_w[:cut] + b_u[:cut], (~active).to(h.dtype), alpha=SHUT)
        rz.flatten(0, 1).addmm_(x, w[:cut].T)
        r, z = rz.split(size, -1)
        n = torch.addmm(2 * b_w[cut:], x, 2 * w[cut:].T).view(steps, rows, size)
        q, before, after = torch.empty_like(n), torch.empty_like(n), torch.empty_like(n)
        u_rz, u_n, b_n, minus_one = u[:cut].T, u[cut:].T, b_u[cut:], h.new_full((), -1)
        for keep_t, rz_t, r_t, z_t, q_t, n_t, before_t, after_t in zip(
            keep, rz, r, z, q, n, before, after, strict=True
        ):
            h = torch.mul(h, keep_t, out=before_t)
            rz_t.addmm_(h, u_rz).sigmoid_()
            torch.addmm(b_n, h, u_n, out=q_t)
            to_tanh(n_t.addcmul_(r_t, q_t, value=2).sigmoid_(), minus_one)
            h = torch.lerp(n_t, h, z_t, out=after_t)
        ctx.cell = cell
        ctx.save_for_backward(*inputs, keep, rz, q, n, before)
        return after, h.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor, last: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, keep, rz, q, n, before = ctx.saved_tensors
        if torch.is_grad_enabled():
            return plain_gradients(ctx, inputs, grad, last)
        x, w, u = inputs[0].flatten(0, 1), inputs[4], inputs[5]
        steps, rows, size = n.shape
        r, z = rz.split(size, -1)
        # The slope of h' by q and by the sums inside r, z and n, for all steps at once. In this
        # order the first three belong to U and the last three to W.
        slopes = n.new_empty(steps, rows, 4, size)
        by_q, by_r, by_z, by_n = slopes.unbind(2)
        tanh_slope(torch.sub(n.new_ones(()), z, out=by_n), n, grad_input=by_n)
        sigmoid_slope(torch.sub(before, n, out=by_z), z, grad_input=by_z)
        sigmoid_slope(torch.mul(by_n, q, out=by_r), r, grad_input=by_r)
        torch.mul(by_n, r, out=by_q)

        flat = slopes.view(steps, rows, 4 * size)
        u_qrz = u.roll(size, 0)
        dh = last.clone(memory_format=torch.contiguous_format)
        dh_wide = dh[:, None]
        per_step = zip(grad, slopes, flat[..., : 3 * size], z, keep, strict=True)
        for grad_t, slopes_t, to_u, z_t, keep_t in reversed(list(per_step)):
            dh.add_(grad_t)
            slopes_t.mul_(dh_wide)  # slopes become gradients
            dh.mul_(z_t).addmm_(to_u, u_qrz).mul_(keep_t)

        flat = flat.flatten(0, 1)
        to_u, to_w, sums = flat[:, : 3 * size], flat[:, size:], flat.sum(0)
        dx = (to_w @ w).view(steps, rows, -1) if ctx.needs_input_grad[1] else None
        dw, du = (x.T @ to_w).T, (before.flatten(0, 1).T @ to_u).T.roll(-size, 0)
        return None, dx, dh, None, None, dw, du, sums[size:], sums[: 3 * size].roll(-size, 0)
