"""Each operation of a step against its torch form."""

from functools import partial

import pytest
import torch

from lorakeet.kernels.layout import PAGE, Activation

# (rows, slot). Row 1 of a batch, which is a sequence of its own, holds NaN.
BATCHES = {
    "mixed": [(1, 2), (1, 1), (27, 1), (3, 0), (5, 2), (2, 3)],
    "decoding": [(1, 3), (1, 1), (1, 0), (1, 1), (1, 2)],
    "alone": [(1, 2)],
}
batches = pytest.mark.parametrize("batch", BATCHES)


def make_rows(rig, batch, **options):
    return rig.rows(BATCHES[batch], padding=int(batch != "alone"), **options)


def make_inputs(rig, rows, width):
    x = rig.random(int(rows.counts[0]), width)
    x[1:2] = torch.nan
    return x


def make_stream(rig, rows, width):
    stream = torch.full((rig.ROWS, width), torch.nan, device=rig.device)
    stream[: int(rows.counts[0])] = make_inputs(rig, rows, width)
    return stream


def product(batch, inputs, widths, rig, **options):
    rows, linear = make_rows(rig, batch), rig.linear(inputs, *widths, **options)
    finish = partial(rig.kernels.finish, rows, rig.pool, linear)
    rig.run(rig.feed(rows, linear, make_inputs(rig, rows, inputs)), finish)
    return rig.seen(rows, linear)


def add_norm(batch, width, centered, rig, first=False):
    rows, norm = make_rows(rig, batch), rig.norm(width, centered)
    source, target = rig.linear(40, width, bias=centered), rig.linear(width, *([21] if centered else [24, 9, 9]))
    stream = make_stream(rig, rows, width) + 3 * centered
    operation = partial(rig.kernels.add_norm, rows, rig.pool, None if first else source, stream, norm, target)
    rig.run(rig.feed(rows, source, make_inputs(rig, rows, 40)), operation, rig.drain(rows, target), state=[stream])
    return rig.seen(rows, target, stream=stream)


def activate(batch, activation, widths, rig):
    rows, source, target = make_rows(rig, batch), rig.linear(24, *widths, bias=True), rig.linear(widths[0], 19)
    operation = partial(rig.kernels.activate, rows, rig.pool, source, activation, target)
    rig.run(rig.feed(rows, source, make_inputs(rig, rows, 24)), operation, rig.drain(rows, target))
    return rig.seen(rows, target)


def attend(steps, geometry, rig, fused=False, pages=range(64), **options):
    """Each step is a list of (sequence, rows). A sequence's slot is its number modulo 4; number 5 holds NaN."""
    heads, kv_heads, head_dim = geometry
    widths = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]
    source, target = rig.linear(24, *([sum(widths)] if fused else widths), bias=fused), rig.linear(widths[0], 19)
    attention = rig.attention(*geometry, pages=pages, **options)
    free, owned, lengths, seen = list(pages[1:]), {}, {}, {}
    for index, step in enumerate(steps):
        runs, table, x = [], [], []
        for sequence, count in step:
            position = lengths.get(sequence, 0)
            lengths[sequence] = position + count
            while len(owned.setdefault(sequence, [])) * PAGE < lengths[sequence]:
                owned[sequence].append(free.pop(-1 if len(free) % 3 else 0))
            runs.append((count, sequence % 4, position, len(table)))
            table += owned[sequence]
            x.append(rig.random(count, 24) * (torch.nan if sequence == 5 else 0.5))
        rows = rig.rows(runs, pages=table, padding=int(len(step) > 1))
        operation = partial(rig.kernels.attend, rows, rig.pool, source, attention, target)
        rig.run(rig.feed(rows, source, torch.cat(x)), operation, rig.drain(rows, target))
        seen |= {f"{name} of step {index}": values for name, values in rig.seen(rows, target).items()}
    return seen


@batches
def test_a_head_with_every_kind_of_adapter(backend, batch):
    backend.compare(partial(product, batch, 70, [301], logits=True))


@batches
def test_three_modules_of_odd_widths_with_a_long_input(exact_backend, batch):
    exact_backend.compare(partial(product, batch, 300, [37, 5, 18], bias=True))


def test_one_row_of_a_weight_that_is_read_in_several_steps(backend):
    backend.compare(partial(product, "alone", 2100, [20]))


@batches
def test_embed(backend, batch):
    def scenario(rig):
        ids = [-3, *(7 * row % 45 for row in range(1, sum(count for count, _ in BATCHES[batch])))]
        runs = [(count, slot, 2 * index + 1, 0) for index, (count, slot) in enumerate(BATCHES[batch])]
        rows, tokens, positions = rig.rows(runs, inputs=ids), rig.embedding(45, 50), rig.embedding(33, 50)
        streams = torch.zeros(2, rig.ROWS, 50, device=rig.device)
        rig.run(
            partial(rig.kernels.embed, rows, rig.pool, tokens, positions, streams[0]),
            partial(rig.kernels.embed, rows, rig.pool, tokens, None, streams[1]),
        )
        return dict(zip(("with positions", "without"), streams[:, : len(ids)].cpu(), strict=True))

    backend.compare(scenario)


@batches
def test_rms_norm(backend, batch):
    backend.compare(partial(add_norm, batch, 50, False))


@pytest.mark.parametrize(("batch", "width"), [("mixed", 600), ("decoding", 77), ("alone", 2300)])
def test_layer_norm_of_rows_that_fit_a_program_and_rows_that_do_not(exact_backend, batch, width):
    exact_backend.compare(partial(add_norm, batch, width, True))


def test_the_first_norm_has_nothing_to_add(exact_backend):
    exact_backend.compare(partial(add_norm, "decoding", 48, False, first=True))


@batches
def test_gated_activation(backend, batch):
    backend.compare(partial(activate, batch, Activation.SILU, [90, 90]))


@pytest.mark.parametrize(
    ("batch", "activation", "width"),
    [("mixed", Activation.GELU_TANH, 290), ("decoding", Activation.RELU, 33), ("alone", Activation.GELU, 520)],
)
def test_plain_activations(exact_backend, batch, activation, width):
    exact_backend.compare(partial(activate, batch, activation, [width]))


def test_select_keeps_the_named_rows(exact_backend):
    def scenario(rig):
        kept = [9, 2, 2, 40, 7, 0]
        rows, target = rig.rows([(1, 2), (4, 1), (1, 0)], inputs=kept), rig.linear(270, 20)
        stream, kept_stream = rig.random(2, rig.ROWS, 530)
        x = torch.zeros_like(target.buffers.x)
        x[:, :270] = rig.random(rig.ROWS, 270)
        rig.run(partial(rig.kernels.select, rows, rig.pool, stream, x, kept_stream, target), rig.drain(rows, target))
        return rig.seen(rows, target, stream=kept_stream)

    exact_backend.compare(scenario)


STEPS = [[(1, 18), (5, 2), (2, 3)], [(2, 1), (1, 15), (3, 2)], [(3, 1), (5, 1), (1, 1), (0, 1)], [(2, 1)]]


def test_attention_with_shared_keys_norms_and_rope(backend):
    backend.compare(partial(attend, STEPS, (3, 1, 24), norms=True))


def test_attention_from_one_fused_module_with_an_odd_head_size(exact_backend):
    exact_backend.compare(partial(attend, STEPS[1:], (2, 2, 7), fused=True, rope=False))


def test_attention_in_a_window_with_more_heads_to_a_key_than_a_program_takes(exact_backend):
    exact_backend.compare(partial(attend, [[(2, 21)], [(2, 1), (1, 1)]], (18, 2, 8), window=5))


@pytest.mark.parametrize("window", [1024, 270])
def test_attention_over_a_context_long_enough_to_be_split(exact_backend, window):
    steps = [[(0, 96)]] * 3 + [[(0, 1), (1, 1)], [(0, 1)]]
    exact_backend.compare(partial(attend, steps, (2, 1, 16), window=window))


def test_attention_for_more_rows_than_are_split(exact_backend):
    def scenario(rig):
        source, target, attention = rig.linear(24, 32, 16, 16), rig.linear(32, 19), rig.attention(2, 1, 16)
        for position in range(2):
            rows = rig.rows([(1, 1, position, 0), (1, 2, position, 1)], pages=[3, 1], padding=64)
            operation = partial(rig.kernels.attend, rows, rig.pool, source, attention, target)
            rig.run(rig.feed(rows, source, rig.random(2, 24)), operation, rig.drain(rows, target))
        return rig.seen(rows, target)

    exact_backend.compare(scenario)


@pytest.mark.parametrize("backend", ["triton-float16", "cpu-float16"], indirect=True)
def test_offsets_past_32_bits(backend):
    """The memory before them is never touched, so it costs a CPU nothing."""
    if backend.kernels.device.type == "cuda" and torch.cuda.mem_get_info()[0] < 18 << 30:
        pytest.skip("needs 18 GiB on the GPU")
    first_page = (1 << 31) // (PAGE * 16)
    scenario = partial(attend, [[(2, 3)], [(2, 1)]], (2, 1, 16), pages=range(first_page, first_page + 4))
    backend.compare(scenario, first_byte=4 << 31)
