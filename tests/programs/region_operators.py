"""As `regions.py`, for operators that a tape must treat specially: sparse ones, masks and views."""

import functools
import sys

import torch
import torch.utils.checkpoint
from no_region import no_region
from regions import CASES, DEVICE, LATE, STEPS, case, fresh_batch, main, see, work
from torch import nn

CASES.clear()


def adjacency(seed):
    generator = torch.Generator().manual_seed(seed)
    places, weights = torch.randperm(16, generator=generator)[:9], torch.rand(9, generator=generator)
    return torch.sparse_coo_tensor(torch.stack([places // 4, places % 4]), weights, (4, 4), device=DEVICE)


@case
def replays_sparse_matrix():
    changes = (
        lambda matrix: matrix._values().data.mul_(2),
        lambda matrix: matrix._indices().data.copy_(adjacency(1)._indices()),
        lambda matrix: matrix.mul_(3),
        lambda matrix: setattr(matrix, "data", adjacency(2)),
    )
    for change in map(no_region, changes):
        for is_between_the_passes in (False, True):

            def replays_sparse_matrix(x, weight, matrix):
                return torch.sparse.mm(matrix, torch.spmm(matrix, x @ weight).tanh()).sin()

            weight, matrix = torch.randn(8, 8, device=DEVICE, requires_grad=True), adjacency(0)
            for step in range(STEPS):
                if step == LATE and not is_between_the_passes:
                    change(matrix)
                result = replays_sparse_matrix(fresh_batch(), weight, matrix)
                if step == LATE and is_between_the_passes:
                    change(matrix)
                try:
                    result.sum().backward()
                except RuntimeError as error:
                    see("inplace" in str(error))
                see(result, weight.grad)


@case
def replays_sparse_gradients():
    def replays_sparse_gradients(tables, words):
        return work(tables[0](words) + tables[1](words).sum(1) + tables[0](words.flip(0)))

    tables = nn.ModuleList([nn.EmbeddingBag(20, 8, sparse=True), nn.Embedding(20, 8, sparse=True)]).to(DEVICE)
    for _ in range(3 * STEPS):
        tables.zero_grad()
        replays_sparse_gradients(tables, torch.randint(20, (4, 3), device=DEVICE)).sum().backward()
        for gradient in (each.grad for each in tables.parameters()):
            see(gradient._indices(), gradient._values(), gradient.is_coalesced())


@case
def replays_complex_numbers():
    def rotation(x, weight):
        return torch.view_as_real(torch.view_as_complex(x.sin().view(4, 4, 2)) * weight[0, :4]).sum(-1)

    def spectrum(x, weight):
        return torch.fft.irfft(torch.einsum("bi,io->bo", torch.fft.rfft(x.tanh()), weight))

    def saved_conjugates(x, weight):
        waves = torch.fft.rfft(x)
        return (waves @ (2 * weight).mH * waves.conj()).abs() * waves.conj().imag

    counts = sys.modules.get("gitm_counts")
    for function in (rotation, spectrum, saved_conjugates):
        function.__qualname__, before = "replays_complex_numbers", counts and counts.backward_graphs
        weight = torch.randn(5, 5, dtype=torch.cfloat, device=DEVICE, requires_grad=True)
        for _ in range(STEPS):
            (result := function(x := fresh_batch().requires_grad_(), weight)).square().sum().backward()
            see(result, x.grad, weight.grad.resolve_conj())
        assert not counts or counts.backward_graphs > before + 3, function.__name__


@case
def conjugates_leave_the_call():
    def gives_one(x, weight):
        return (work(x) * weight).conj()

    def passes_one_back(x, weight):
        return work(x) * weight.conj()

    def writes_through_one(x, weight):
        weight.detach().conj().add_(1j)
        return work(x) * weight

    for function in (gives_one, passes_one_back, writes_through_one):
        source = torch.randn(4, 8, dtype=torch.cfloat, device=DEVICE, requires_grad=True)
        for _ in range(STEPS):
            (weight := source.clone()).register_hook(lambda gradient: see(gradient.is_conj()))
            (result := function(fresh_batch(), weight)).abs().sum().backward()
            see(result.is_conj(), result.resolve_conj(), source.grad.resolve_conj(), weight)


@case
def replays_views_that_get_a_gradient_later():
    def of_an_output(x):
        return (tokens := work(x)), tokens[0]

    def of_a_hidden_tensor(x):
        return (tokens := work(x))[:2], tokens[1]

    def of_an_input(x):
        return x, x[0], work(x)

    prompt = torch.randn(8, device=DEVICE, requires_grad=True)
    for function in (of_an_output, of_a_hidden_tensor, of_an_input):
        for _ in range(STEPS):
            whole, row, *_ = function(fresh_batch())
            row += prompt
            see(*torch.autograd.grad(whole.square().sum(), prompt))


@case
def returns_data_beside_its_tensor():
    def both(x):
        return (hidden := work(x * weight).tanh()), hidden.data

    weight = torch.randn(8, device=DEVICE, requires_grad=True)
    for _ in range(STEPS):
        hidden, raw = both(fresh_batch())
        raw.clamp_(-0.9, 0.9)
        see(*torch.autograd.grad(hidden.sum(), weight))


@case
def replays_smoothed_labels_until_some_are_ignored():
    def replays_smoothed_labels_until_some_are_ignored(logits, targets):
        return nn.functional.cross_entropy(2 * logits, targets, weights, label_smoothing=0.1)

    weights = torch.rand(12, device=DEVICE) + 0.1
    for step in range(24):
        logits, targets = torch.randn(40, 12, device=DEVICE), torch.randint(12, (40,), device=DEVICE)
        targets[torch.rand(40, device=DEVICE) < 0.3 * (step > LATE)] = -100
        see(replays_smoothed_labels_until_some_are_ignored(logits, targets))


@case
def fused_layer_gets_other_sizes():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=DEVICE).eval()

    def encode(x):
        return work(layer(x))

    for rows, length in ((3, 5), (2, 7), (4, 1), (2, 2), (3, 2), (2, 3), (5, 2)):
        with torch.no_grad():
            see(*(encode(torch.randn(length, rows, 16, device=DEVICE).transpose(0, 1)) for _ in range(4)))


@case
def weights_change_under_one_autocast():
    def clears():
        weight.data.mul_(0.9).add_(0.01).clamp_(-1, 1).sin_()
        torch.clear_autocast_cache()

    def casts_by_hand():
        return work(rows @ weight.to(rows.dtype))

    weight, rows = nn.Parameter(torch.randn(8, 8, device=DEVICE)), fresh_batch().bfloat16()
    with torch.autocast(DEVICE, torch.bfloat16):
        see(*((rows @ weight, clears())[0].float() for _ in range(STEPS)))
    for _ in range(STEPS):
        with torch.autocast(DEVICE, torch.bfloat16):
            casts_by_hand()
            weight.data.mul_(0.9)
            see((rows @ weight).float())


@case
def indices_are_clamped_after_a_read():
    def halves(x, words):
        assert x.isfinite().all()
        flat = words.t().reshape(-1).clamp_(max=9)
        return flat[:6], flat[6:], work(x)

    for step in range(STEPS):
        see(*halves(fresh_batch(), torch.randint(9 if step < LATE else 30, (3, 4), device=DEVICE)))


@case
def offset_counts_from_the_storage():
    def windows(x):
        return work(x.as_strided((5, 4), (1, 1), 0))

    series = torch.arange(256.0, device=DEVICE)
    see(*(windows(series[128 * (step >= LATE) :][:16]) for step in range(STEPS)))


@case
def lengths_on_the_host():
    """Each function meets other lengths late, in tensors of the same shapes."""
    packing, split, recurrent = nn.utils.rnn, torch.tensor_split, nn.GRU(8, 8).to(DEVICE)

    def packs(x, lengths, _):
        return work(packing.pack_padded_sequence(x, lengths).data)

    def runs_packed(x, _, packed):
        return work(recurrent(packed)[1])

    def unpacks(x, _, packed):
        return work(packing.pad_packed_sequence(packed)[0])

    def splits(x, lengths, _):
        return work(split(x, lengths[1:2])[0].sum(0))

    def aligns(x, lengths, _):
        targets = torch.ones(3, 1, dtype=torch.int64, device=DEVICE)
        return work(nn.functional.ctc_loss(x.log_softmax(2), targets, lengths, lengths * 0 + 1, reduction="none"))

    for function in (packs, runs_packed, unpacks, splits, aligns):
        for step in range(STEPS):
            x, lengths = torch.randn(4, 3, 8, device=DEVICE), torch.tensor([4, 3, 1] if step < LATE else [4, 2, 2])
            with torch.no_grad():
                see(function(x, lengths, packing.pack_padded_sequence(x, lengths)))


@case
def norms_from_singular_values():
    """The first matrices have the same norm by any algorithm."""
    for norm in (torch.norm, torch.linalg.norm):

        def nuclear(x, norm=norm):
            return work(x), norm(x, "nuc")

        for step in range(2 * STEPS):
            see(*nuclear(torch.eye(8, device=DEVICE) if step < LATE else torch.randn(8, 8, device=DEVICE)))


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.save_for_backward(factor)
        return work(x)

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].to(DEVICE), None


@case
def host_tensor_for_the_backward_pass_only():
    def scales(x, factor):
        return work(Scaled.apply(x, factor))

    for step in range(STEPS):
        x = fresh_batch().requires_grad_()
        scales(x, torch.full((8,), 1.0 + (step >= LATE))).sum().backward()
        see(x.grad)


@case
def replays_masked_copy():
    def replays_masked_copy(x, best):
        mask, rows, y = x > best, x[:, 0] > 0, work(x)
        best[mask] = x[mask]
        y[rows] = x[rows]
        top = x == x.max()
        y[top] = x[top]
        return y

    best = torch.full((4, 8), -0.0, device=DEVICE)
    for _ in range(2 * STEPS):
        see(replays_masked_copy(fresh_batch(), best), best.clone())


@case
def replays_selection_of_a_steady_size():
    def replays_selection_of_a_steady_size(x, weight, keep):
        y = work(x @ weight)
        z = y.new_zeros(4, 8)
        z[keep] = y[keep].sin()
        return z[:, keep.repeat(2)] + y[keep.nonzero()[:, 0]].sum() + y[keep[:, None] & (y == y)].mean()

    weight = torch.randn(8, 8, device=DEVICE, requires_grad=True)
    for step in range(3 * STEPS):
        keep = torch.randperm(4, device=DEVICE) < {20: 1, 22: 0, 24: 4}.get(step, 2)
        result = replays_selection_of_a_steady_size(fresh_batch(), weight, keep)
        result.sum().backward()
        see(result, weight.grad)


@case
def replays_parts_of_one_tensor():
    def replays_parts_of_one_tensor(x, weight):
        mean, spread = work(x @ weight).chunk(2, dim=1)
        return mean + torch.randn_like(mean) * spread.exp() * mean, mean, spread

    weight = torch.randn(8, 8, device=DEVICE, requires_grad=True)
    for step in range(2 * STEPS):
        drawn, mean, spread = replays_parts_of_one_tensor(fresh_batch(), weight)
        if step == 2 * LATE:
            try:
                spread.mul_(2)
            except RuntimeError as error:
                see("multiple views" in str(error))
        (drawn.sum() + (mean * mean - spread.exp() + spread).sum()).backward()
        see(drawn, mean, spread, spread.data_ptr() - mean.data_ptr(), weight.grad)


@case
def replays_spectral_norm_beside_a_subclass():
    class Marked(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

    def replays_spectral_norm_beside_a_subclass(layer, x):
        return x if isinstance(x, Marked) else work(layer(x))

    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)).to(DEVICE)
    for _ in range(STEPS):
        replays_spectral_norm_beside_a_subclass(layer, fresh_batch()).sum().backward()
        see(*(each.grad for each in layer.parameters()), *(each.clone() for each in layer.buffers()))


@case
def draws_in_a_batched_backward_pass():
    class Noisy(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, gradient: gradient * torch.rand_like(gradient))

    def noisy(x, weight):
        return work(Noisy.apply(x @ weight))

    weight = torch.randn(8, 8, device=DEVICE, requires_grad=True)
    for _ in range(STEPS):
        y = noisy(fresh_batch(), weight)
        try:
            see(*torch.autograd.grad(y, weight, torch.stack([y, -y]).detach(), is_grads_batched=True))
        except RuntimeError as error:
            see(str(error))


@case
def replays_reshaped_slices():
    def replays_reshaped_slices(x, weight):
        return (x @ weight).t()[:4].reshape(2, 2, 4).sin().cos()

    weight = torch.randn(8, 8, device=DEVICE, requires_grad=True)
    for _ in range(STEPS):
        replays_reshaped_slices(fresh_batch(), weight).sum().backward()
        see(weight.grad)


@case
def looks_at_what_a_mask_selects():
    class Counting:
        def __setitem__(self, mask, values):
            self.result[mask] = values
            self.result += len(values)

    def counts(x):
        mask, y = x > 0, work(x)
        y[mask] = (chosen := x[mask])
        return y + len(chosen)

    def passes_it_on(x):
        mask, y = x > 0, Counting()
        y.result = work(x)
        y[mask] = x[mask]
        return y.result

    def drops_it(x):
        return work(x) + len(x[x > 0])

    def uses_two_masks(x):
        mask, y = x > 0, work(x)
        other = mask.flip(0)
        y[other] = x[mask]
        return y

    for function in (counts, passes_it_on, drops_it, uses_two_masks):
        for _ in range(STEPS):
            see(function(fresh_batch()))


@case
def batched_backward_pass_through_a_freed_graph():
    def once(x, layer):
        return work(layer(x))

    layer = nn.Linear(8, 8).to(DEVICE)
    for step in range(STEPS):
        (y := once(fresh_batch(), layer)).sum().backward()
        back = functools.partial(torch.autograd.grad, y, layer.weight)
        for way in (functools.partial(back, is_grads_batched=True), torch.vmap(back)) if step >= LATE else ():
            try:
                way(torch.stack([y, -y]).detach())
            except RuntimeError as error:
                see(str(error))


@case
def sets_a_checkpoint_up_in_a_batched_backward_pass():
    def noisy(x, layer):
        return torch.utils.checkpoint.checkpoint(layer, work(x + torch.randn_like(x)), use_reentrant=False).sin()

    layer = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(DEVICE)
    for step in range(STEPS):
        y = noisy(x := fresh_batch().requires_grad_(), layer)
        if step < LATE:
            y.sum().backward()
        else:
            x.data.add_(1)
            see(*torch.autograd.grad(y, layer[0].weight, torch.stack([y, -y]).detach(), is_grads_batched=True))


@case
def replays_parts_of_weights_in_inference_mode():
    def replays_parts_of_weights_in_inference_mode(x, memory):
        return attention(x, memory, memory.narrow(0, 0, 4).sin())[0] + sum(x.chunk(2)).sum()

    attention = nn.MultiheadAttention(8, 2).to(DEVICE).eval()
    for _ in range(STEPS):
        x, memory = fresh_batch(), fresh_batch()
        with torch.inference_mode():
            see(replays_parts_of_weights_in_inference_mode(x, memory))


@case
def replays_new_tensors_with_attributes():
    def replays_new_tensors_with_attributes(x):
        result = work(x @ weight)
        result.kind, result.parts, result.itself = "hidden", [x, result.sum()], result
        return result, {"again": result}

    weight = torch.randn(8, 8, device=DEVICE, requires_grad=True)
    for _ in range(STEPS):
        result, more = replays_new_tensors_with_attributes(x := fresh_batch())
        result.parts[1].backward()
        see(result, list(vars(result)), result.kind, *result.parts, weight.grad)
        see(result.itself is result is more["again"], result.parts[0] is x)


@case
def replays_write_through_an_expanded_view():
    def replays_write_through_an_expanded_view(x):
        table.add_(x)
        table[:1].expand(4, 8).fill_(2)
        return work(table)

    table = fresh_batch()
    see(*(replays_write_through_an_expanded_view(fresh_batch()) for _ in range(STEPS)))


@case
def graph_that_was_wrong_matches_on_zeros():
    """On a CPU, a recording takes autocast from the products in `bilinear`."""

    def multiplies(x):
        return nn.functional.bilinear(x, x, weight).exp().tanh().sigmoid()

    weight = torch.randn(3, 8, 8, device=DEVICE)
    for scale in [1.0] * 5 + [0.0] * STEPS + [1.0] * 3:
        with torch.autocast(DEVICE, torch.bfloat16):
            see(multiplies(fresh_batch() * scale).float())


@no_region
def clips_gradients(loss_of, count):
    """Clipping scales a buffer once for each weight whose gradient lies in it."""
    weights = [torch.randn(32, device=DEVICE, requires_grad=True) for _ in range(count)]
    for _ in range(STEPS):
        loss_of(fresh_batch().flatten(), *weights).backward()
        nn.utils.clip_grad_norm_(weights, 0.1, foreach=False)
        for each in weights:
            see(each.grad, [each.grad.data_ptr() == other.grad.data_ptr() for other in weights])
        for each in weights:
            each.grad = None


@case
def replays_views_of_weights_that_get_one_gradient():
    def replays_views_of_weights_that_get_one_gradient(x, a, b, c, d):
        return work(x.sin() + a[None] + b.view(1, -1) + c.reshape(1, 32) + (d + d.cos()))

    clips_gradients(no_region(lambda *given: replays_views_of_weights_that_get_one_gradient(*given).sum()), 4)


@case
def replays_weights_that_get_the_incoming_gradient():
    def replays_weights_that_get_the_incoming_gradient(x, a, b, c, d):
        return work(x) + a, work(x.cos()) + b, work(x.sin()) + c[None] + d[None]

    @no_region
    def loss_of(x, *weights):
        one, two, three = replays_weights_that_get_the_incoming_gradient(x, *weights[:4])
        return (one + two).square().sum() + (three + weights[4][None]).square().sum()

    clips_gradients(loss_of, 5)


@case
def replays_weight_that_is_added_to_a_view_of_another():
    def replays_weight_that_is_added_to_a_view_of_another(x, a, b, c, d):
        return work(x + (a + b.view(4, 8).flatten())) * ((c + x) + d.view(4, 8).flatten()).cos()

    clips_gradients(no_region(lambda *given: replays_weight_that_is_added_to_a_view_of_another(*given).sum()), 4)


@case
def replays_inputs_that_get_one_gradient():
    def replays_inputs_that_get_one_gradient(x, a, b, c):
        return work(x + a + b), work(x) + c

    @no_region
    def loss_of(x, a, b, c, d):
        one, two = replays_inputs_that_get_one_gradient(x[None], a[None], b[None], c[None])
        return (one + two + d[None]).square().sum()

    clips_gradients(loss_of, 4)


if __name__ == "__main__":
    main()
