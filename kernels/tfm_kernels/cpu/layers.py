"""The layers of `tfm_kernels.layers`, on panels."""

from tfm_kernels.cpu.arguments import Mlp, Norm, QueryScaling, Rope, Workspace
from tfm_kernels.cpu.elementary import cos_sin, gelu, gelu_tanh, sigmoid
from tfm_kernels.cpu.lanes import (
    LANES,
    Lanes,
    Panel,
    fma,
    get_address,
    inline,
    log,
    maximum,
    read_float,
    routine,
    slice_panel,
    splat,
    sqrt,
    write_float,
)
from tfm_kernels.cpu.linear import apply_linear_tile


@routine
def _activate(hidden: Panel, channels: int, tokens: int, layer: Mlp) -> None:
    relu, is_tanh, low_precision = layer.relu, layer.gelu_tanh, layer.down.use_bf16
    for channel in range(channels):
        for token in range(0, tokens, LANES):
            x = hidden[channel, token]
            if is_tanh:
                hidden[channel, token] = gelu_tanh(x)
            else:
                hidden[channel, token] = maximum(0.0, x) if relu else gelu(x, low_precision)


@routine
def apply_mlp(
    layer: Mlp, x: Panel, tokens: int, out: Panel, workspace: Workspace, outputs: int, first_output: int = 0
) -> None:
    hidden, gates, chunk, width = workspace.hidden, workspace.gates, workspace.hidden_chunk, layer.up.inputs
    for start in range(0, layer.up.outputs, chunk):
        channels = min(chunk, layer.up.outputs - start)
        apply_linear_tile(layer.up, x, tokens, hidden, workspace, outputs=channels, inputs=width, first_output=start)
        if layer.gate.outputs:
            apply_linear_tile(
                layer.gate, x, tokens, gates, workspace, outputs=channels, inputs=width, first_output=start
            )
            for channel in range(channels):
                for token in range(0, tokens, LANES):
                    hidden[channel, token] *= gates[channel, token] * sigmoid(gates[channel, token])
        else:
            _activate(hidden, channels, tokens, layer)
        for offset in range(0, channels, layer.down.block_k):
            inputs, hidden_tile = min(layer.down.block_k, channels - offset), slice_panel(hidden, offset, 0)
            apply_linear_tile(
                layer.down,
                hidden_tile,
                tokens,
                out,
                workspace,
                outputs,
                inputs,
                first_output,
                first_input=start + offset,
            )


@inline
def _compute_moment(x: Panel, channels: int, token: int, center: Lanes, squared: bool) -> Lanes:
    """Return the mean of `x - center`, or of its square. Four accumulators hide the FMA latency."""
    first = second = third = fourth = splat(0.0)
    for channel in range(channels):
        deviation = x[channel, token] - center
        total = fma(deviation, deviation, first) if squared else deviation + first
        first, second, third, fourth = second, third, fourth, total
    return ((first + second) + (third + fourth)) / channels


@inline
def compute_norm_stats(norm: Norm, x: Panel, channels: int, token: int) -> tuple[Lanes, Lanes]:
    """Return the mean and the rstd of one vector of tokens."""
    mean = _compute_moment(x, channels, token, splat(0.0), False) if norm.centered else splat(0.0)
    return mean, 1.0 / sqrt(_compute_moment(x, channels, token, mean, True) + norm.eps)


@routine
def normalize(norm: Norm, x: Panel, channels: int, tokens: int, out: Panel) -> Panel:
    """Return the result's panel: `out`, which may alias `x`, or `x` if `norm` is absent."""
    if not norm.present:
        return x
    weight, bias = norm.weight, norm.bias
    for token in range(0, tokens, LANES):
        mean, factor = compute_norm_stats(norm, x, channels, token)
        for channel in range(channels):
            value = (x[channel, token] - mean) * factor
            if weight:
                value *= read_float(weight, channel)
            if bias:
                value += read_float(bias, channel)
            out[channel, token] = value
    return out


@inline
def compute_positions(start: int, length: int, workspace: Workspace) -> Lanes:
    """Return the positions of a vector of tokens, from `start` in a concatenation of sequences of `length`."""
    position = start % length
    for lane in range(LANES):
        write_float(get_address(workspace.addresses, 0, 0), lane, position)
        position = position + 1 if position + 1 < length else 0
    return workspace.addresses[0, 0]


@routine
def apply_rope(
    rope: Rope, x: Panel, head_dim: int, start: int, tokens: int, length: int, workspace: Workspace, heads: int = 1
) -> None:
    """Rotate `x` in place. `start` indexes the concatenation of sequences of `length` tokens."""
    if not rope.inv_freq:
        return
    pair_stride, partner_offset = (2, 1) if rope.interleaved else (1, head_dim // 2)
    for token in range(0, tokens, LANES):
        positions = compute_positions(start + token, length, workspace)
        for pair in range(head_dim // 2):
            cos, sin = cos_sin(positions * read_float(rope.inv_freq, pair))
            for head in range(heads):
                channel = head * head_dim + pair * pair_stride
                value, partner = x[channel, token], x[channel + partner_offset, token]
                x[channel, token] = value * cos - partner * sin
                x[channel + partner_offset, token] = fma(value, sin, partner * cos)


@routine
def scale_queries(
    scaling: QueryScaling,
    q: Panel,  # [head_dim, tokens] of one head
    head: int,
    head_dim: int,
    tokens: int,
    key_count: int,
    out: Panel,
    workspace: Workspace,
) -> Panel:
    """Apply QASSMax, `q * scale(log n) * (1 + tanh(gate(q)))`. Return `out`, or `q` if `scaling` is absent."""
    if not scaling.present:
        return q
    factors, gates = scaling.factors, scaling.gates
    log_count = splat(log(max(key_count, 1)))
    if scaling.slopes:
        for channel in range(head_dim):
            factors[channel, 0] = log_count * read_float(scaling.slopes, head)
    else:
        factors[head_dim, 0] = log_count
        source = slice_panel(factors, head_dim, 0)
        apply_mlp(scaling.scale, source, 1, factors, workspace, outputs=head_dim, first_output=head * head_dim)
    is_gated = scaling.gate.up.outputs > 0
    if is_gated:
        apply_mlp(scaling.gate, q, tokens, gates, workspace, outputs=head_dim)
    for channel in range(head_dim):
        factor = read_float(get_address(factors, channel, 0), 0)
        for token in range(0, tokens, LANES):
            scaled = q[channel, token] * factor
            if is_gated:
                scaled *= 2.0 * sigmoid(2.0 * gates[channel, token])  # 1 + tanh
            out[channel, token] = scaled
    return out
