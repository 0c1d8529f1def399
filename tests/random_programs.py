"""Seeded random programs of views, arithmetic and reductions, as Python source so that a failure can be read."""

import math
import random

import torch

SIZES = [1, 2, 2, 3, 4, 4, 6, 8]
MAX_ELEMENTS = 600


def _index(rng, x):
    def entry(size):
        start = rng.randrange(-size, size) if size else 0
        stop = rng.choice(["", "", rng.randrange(size + 1), -1])
        return rng.choice(
            [":", ":", f"{start}:", f":{stop}", f"{start % 2}::2", f"{start}:{stop}:3", f"{start}", "None, :"]
        )

    kept = rng.randrange(x.dim() + 1)
    if rng.random() < 0.5:
        return f"[{', '.join([*map(entry, x.shape[:kept]), '...'])}]"
    return f"[{', '.join(['...', *map(entry, x.shape[kept:])])}]"


def _factors(rng, count):
    shape = []
    while len(shape) < 3 and count > 1 and rng.random() < 0.75:
        shape.append(rng.choice([size for size in range(1, count + 1) if count % size == 0]))
        count //= shape[-1]
    return (*shape, count)


def _view(rng, name, x):
    dim, other = (rng.randrange(-x.dim(), x.dim()) if x.dim() else 0 for _ in range(2))
    size = x.shape[dim] if x.dim() else 1
    return name + rng.choice(
        [
            _index(rng, x),
            _index(rng, x),
            f".reshape({_factors(rng, x.numel())})",
            f".view({_factors(rng, x.numel())})",
            f".flatten({min(dim, other)}, {max(dim, other)})",
            f".unflatten({dim}, {_factors(rng, size)})",
            f".transpose({dim}, {other})",
            f".permute({rng.sample(range(x.dim()), x.dim())})",
            f".movedim({dim}, {other})",
            ".mT",
            ".squeeze()",
            f".unsqueeze({dim})",
            f".expand({[rng.choice([2, 3]) if size == 1 else -1 for size in x.shape]})",
            f".narrow({dim}, {size // 3}, {size // 2})",
            f".chunk({rng.choice([2, 3])}, {dim})[{rng.choice([0, -1])}]",
            f".split({rng.choice([1, 2, 3])}, {dim})[{rng.choice([0, -1])}]",
            f".unbind({dim})[{rng.choice([0, -1])}]",
            f".diagonal({rng.choice([0, 1])}, {dim}, {other})",
            f".repeat_interleave({rng.choice([2, 3])}, {dim})",
            ".contiguous()",
        ]
    )


def _reduction(rng, name, x):
    dims = tuple(rng.sample(range(x.dim()), rng.randrange(x.dim() + 1))) or None
    dim, keep = rng.randrange(-x.dim(), x.dim()) if x.dim() else 0, rng.random() < 0.7
    # Nothing whose gradient jumps at a tie or at 0: views repeat elements, and rounding would decide.
    return rng.choice(
        [
            f"{name}.sum({dims}, keepdim={keep})",
            f"{name} - {name}.mean({dims}, keepdim={keep})",
            f"{name}.var({dims}, correction=0, keepdim={keep})",
            f"{name}.logsumexp({dim}, keepdim={keep})",
            f"{name}.softmax({dim})",
            f"{name}.log_softmax({dim})",
            f"{name} * {name}.detach().amax({dim}, keepdim=True)",
            f"F.rms_norm({name}, {tuple(x.shape[dim:])}, eps=0.1)",
            f"F.cross_entropy({name}, ({name}.detach().select(1, 0) > 0.1).long(), reduction='none')",
        ]
    )


def any_line(rng, values):
    names = list(values)
    a, b, c = rng.choice(names[-3:]), rng.choice(names), rng.choice(names)
    dim = rng.randrange(-3, 3)
    kind = rng.random()
    if rng.random() < 0.2 and values[a].numel():
        return _reduction(rng, a, values[a])
    if kind < 0.4:
        return _view(rng, a, values[a])
    if kind < 0.55:
        return f"{_view(rng, a, values[a])} * {_view(rng, b, values[b])}"
    if kind < 0.7:
        return rng.choice(
            [f"torch.cat([{a}, {b}], {dim})", f"torch.cat([{b}, -{a}, {c}], {dim})", f"torch.stack([{a}, {b}], {dim})"]
        )
    return rng.choice(
        [
            f"{a} * {b}",
            f"{b} - 0.5 * {a}",
            f"{a} + {b}.reshape_as({a})",
            f"{a}.sin()",
            f"torch.where({b} > 0.1, {a}, {c}.tanh())",
            f"{a}.detach() * {a}",
            f"torch.ones_like({a}) + {b}",
            f"(({a} + 1), {a}.add_({b}))[1]",
        ]
    )


def activation_line(rng, values):
    """Steps whose derivatives need no input, so that a call may save its results instead."""
    a, b, c = rng.choice(list(values)[-2:]), rng.choice(list(values)), rng.choice(list(values))
    return rng.choice(
        [
            f"{a}.{rng.choice(['relu', 'sigmoid', 'tanh'])}()",
            f"({a} + {b}).{rng.choice(['relu', 'sigmoid', 'tanh'])}()",
            f"{a} + {b}",
            f"torch.where({b}.long() == 0, {a}, {c})",
            f"{a}.masked_fill({b}.long() == 0, 0)",
            f"{a}.long().double() + {b}",
            _view(rng, a, values[a]),
        ]
    )


def half_line(rng, values):
    """Steps that PyTorch rounds correctly, so that any difference is ours."""
    a, b, c = rng.choice(list(values)[-3:]), rng.choice(list(values)), rng.choice(list(values))
    return rng.choice(
        [
            f"{a} * {b}",
            f"{a} - {b} * {c}",
            f"{a} * 3",
            f"({a}.float() * {b}).to({a}.dtype)",
            f"torch.where({b} > {a}, {a}, {c})",
            f"torch.cat([{a}, {b}], {rng.randrange(-2, 2)})",
            f"(({a} + 1), {a}.add_({b}))[1]",
            _view(rng, a, values[a]),
        ]
    )


def random_input(rng, device, dtype):
    shape = [rng.choice(SIZES) for _ in range(rng.choice([0, 1, 2, 2, 3, 3, 4]))]
    while math.prod(shape) > MAX_ELEMENTS // 4:
        shape.pop()
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else list(range(len(shape)))
    x = torch.randn([shape[dim] for dim in order], dtype=torch.float64).to(device, dtype)
    x = x.permute([order.index(dim) for dim in range(len(shape))])
    return (torch.stack([x, x], -1)[..., 1] if rng.random() < 0.15 else x).requires_grad_()


def writable(inputs):
    """Copies that are no leaves, with the same strides."""
    return [x.new_empty_strided(x.shape, x.stride()).copy_(x) for x in inputs]


def random_program(seed, device, make_line=any_line, dtype=torch.float64):
    """Its source, the function, and leaves on whose `writable` copies the plain function runs, with its backward."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    inputs = [random_input(rng, device, dtype) for _ in range(rng.choice([1, 2, 3]))]
    header, lines = f"def program({', '.join(f'x{n}' for n in range(len(inputs)))}):", []

    def built(lines, returned):
        source, namespace = (
            "\n    ".join([header, *lines, f"return {returned}"]),
            {"torch": torch, "F": torch.nn.functional},
        )
        exec(source, namespace)
        return source, namespace["program"]

    values, length = built([], "locals()")[1](*writable(inputs)), rng.randrange(2, 10)
    while len(lines) < length:
        try:
            line = f"v{len(lines)} = {make_line(rng, values)}"
            tried = built([*lines, line], "locals()")[1](*writable(inputs))
            if "add_" in line:  # autograd must accept the write, and it must not race with a read
                target, other = (tried[name] for name in line.split("), ")[1][:-5].split(".add_("))
                if other.untyped_storage() is target.untyped_storage() or not target.requires_grad:
                    continue
                torch.autograd.grad(sum(y.sum() for y in tried.values()), inputs)
        except (RuntimeError, IndexError, ValueError):
            continue
        newest = tried[f"v{len(lines)}"]
        if newest.numel() <= MAX_ELEMENTS and (newest.numel() or rng.random() < 0.1):
            values, lines = tried, [*lines, line]
    returned = [f"v{length - 1}", *rng.sample(list(values), rng.choice([0, 1, 2, 3]))]
    return *built(lines, f"{', '.join(returned)},"), inputs
