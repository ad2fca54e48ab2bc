"""The fast path of `scan` for an LSTM: in place, with a hand-written backward pass.

With h and c the memory before a step, torch's LSTM is
    i, f, o = sigmoid(W x + U h + b)      g = tanh(W_g x + U_g h + b_g)
    c' = f c + i g                        h' = o tanh(c')
Only the product with U and the gates stay inside the loop over time.
"""

from typing import Any

import torch
from torch import Tensor

from mappo.models.fused.gates import SHUT, plain_gradients, sigmoid_slope, tanh_slope, to_tanh
from mappo.models.replayable import replayable


@replayable
def lstm_scan(
    cell: Any, x: Tensor, memory: Tensor, first: Tensor, active: Tensor
) -> tuple[Tensor, Tensor]:
    weights = (cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
    return _Scan.apply(cell, x, memory, first, active, *weights)


@replayable
class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, memory, first, active, w, u, b_w, b_u = inputs
        (h, c), b = memory.chunk(2, -1), b_w + b_u
        steps, rows, size = len(x), *h.shape
        x = x.flatten(0, 1)
        keep, idle = (~first).to(h.dtype), (~active).to(h.dtype)
        # By gate, in torch's order i, f, g, o. An idle row has i = o = 0 and f = 1.
        scale, hold = b.new_ones(4, size), b.new_full((4, size), -SHUT)
        scale[2].fill_(2)  # so that one sigmoid serves all four
        hold[1].fill_(SHUT)
        scale, minus_one = scale.flatten(), h.new_full((), -1)
        gates = torch.addcmul(b * scale, idle, hold.flatten())
        gates.flatten(0, 1).addmm_(x, w.T * scale)
        h_before, c_before, tanh_c, after = (h.new_empty(steps, rows, size) for _ in range(4))
        scaled_u = u.T * scale
        for t, (gates_t, i, f, g, o) in enumerate(zip(gates, *gates.split(size, -1), strict=True)):
            h = torch.mul(h, keep[t], out=h_before[t])
            c = torch.mul(c, keep[t], out=c_before[t])
            gates_t.addmm_(h, scaled_u).sigmoid_()
            c = (f * c).addcmul_(i, to_tanh(g, minus_one))
            to_tanh(torch.add(c, c, out=tanh_c[t]).sigmoid_(), minus_one)
            h = torch.mul(h, idle[t], out=after[t]).addcmul_(o, tanh_c[t])
        ctx.cell = cell
        ctx.save_for_backward(*inputs, keep, idle, gates, h_before, c_before, tanh_c)
        return after, torch.cat([h, c], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, last: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, keep, idle, gates, h_before, c_before, tanh_c = ctx.saved_tensors
        if torch.is_grad_enabled():
            return plain_gradients(ctx, inputs, grad, last)
        x, w, u = inputs[0].flatten(0, 1), inputs[4], inputs[5]
        steps, rows, size = tanh_c.shape
        i, f, g, o = gates.split(size, -1)
        # For all steps at once: the slope of c' by the sums inside i, f and g, and of h' by the
        # sum inside o and by c'.
        slopes = gates.new_empty(steps, rows, 4, size)
        by_i, by_f, by_g, by_o = slopes.unbind(2)
        sigmoid_slope(g, i, grad_input=by_i)
        sigmoid_slope(c_before, f, grad_input=by_f)
        tanh_slope(i, g, grad_input=by_g)
        sigmoid_slope(tanh_c, o, grad_input=by_o)
        by_c = tanh_slope(o, tanh_c, grad_input=torch.empty_like(tanh_c))

        flat = slopes.flatten(2)
        dh, dc = both = torch.stack(last.chunk(2, -1))
        for t in reversed(range(steps)):
            dc.addcmul_(dh.add_(grad[t]), by_c[t])
            slopes[t, :, :3].mul_(dc[:, None])  # slopes become gradients
            by_o[t].mul_(dh)
            dh.mul_(idle[t]).addmm_(flat[t], u)
            dc.mul_(f[t])
            both.mul_(keep[t])

        flat = flat.flatten(0, 1)
        dx = (flat @ w).view(steps, rows, -1) if ctx.needs_input_grad[1] else None
        dw, du = (x.T @ flat).T, flat.T @ h_before.flatten(0, 1)
        db = flat.sum(0)
        return None, dx, torch.cat([dh, dc], -1), None, None, dw, du, db, db
