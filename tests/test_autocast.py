"""GPU autocast's dtypes, on fake CUDA tensors so that they are checked without a GPU too."""

import itertools
import operator

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

import stridewise as sw
from stridewise.models.acceleration import _REPLACEMENTS

pytestmark = pytest.mark.no_kernels

UNARY = "neg abs sign reciprocal square sqrt rsqrt exp expm1 log log1p sin cos erf sigmoid tanh relu"
UNARY += " round frac exp2 log2 log10 tan asin acos atan sinh cosh asinh acosh atanh erfc logit nan_to_num"
REDUCTIONS = "sum mean amax var std logsumexp softmax log_softmax"
OPERATORS = [getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")]
EXPRESSIONS = {
    **{name: getattr(torch, name) for name in UNARY.split()},
    **{name: getattr(F, name) for name in ("silu", "gelu", "softplus", "elu", "mish", "logsigmoid", "softsign", "glu")},
    **{f"x {op.__name__} 2": lambda x, op=op: op(x, 2) for op in OPERATORS},
    **{f"2 {op.__name__} x": lambda x, op=op: op(2, x) for op in OPERATORS},
    **{f"x {op.__name__} x": lambda x, op=op: op(x, x) for op in OPERATORS},
    "torch.div(2, x)": lambda x: torch.div(2, x),
    "special": lambda x: (torch.special.expm1(x), torch.special.log1p(x), torch.special.expit(x)),
    "others": lambda x: (x.atan2(x), x.lerp(x, 0.5), x.clamp(0, 1), x.fmax(x), x.where(x > 0, 1)),
    **{name: lambda x, name=name: getattr(torch, name)(x, 1) for name in REDUCTIONS.split()},
    "with a dtype": lambda x: (x.sum(dtype=x.dtype), x.softmax(0, x.dtype), x.norm(dtype=x.dtype)),
    "norms": lambda x: (x.norm(), F.normalize(x), F.layer_norm(x, (4,)), F.rms_norm(x, (4,)), F.group_norm(x, 2)),
    "distances": lambda x: tuple(f(x, x) for f in (F.mse_loss, F.huber_loss, F.binary_cross_entropy_with_logits)),
    "promoting": lambda x: (x.addcmul(x, x), x.addcdiv(x, x), x.xlogy(x), x.hypot(x)),
    "beside one fp32 element": lambda x: (x.addcmul(x, s := x.sum()), x.addcdiv(x, s), x.atan2(s), s.arctan2(x), x * s),
    "beside other elements": lambda x: (x.atan2(x.sum().double()), x.addcmul(x, torch.ones(())), x.atan2(x.argmax())),
    "narrowing": lambda x: F.prelu(x, x.sum().float()),
    "losses": lambda x: (F.cross_entropy(x, x), F.cross_entropy(x, x.argmax(1)), F.nll_loss(x, x.argmax(1))),
    "in place": lambda x: ((x + 1).exp_(), (x + 1).pow_(2), (x + 1).reciprocal_()),
}


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def x(request):
    # `torch.autocast` turns itself off where there is no GPU.
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", request.param)
    torch.set_autocast_enabled("cuda", True)
    with FakeTensorMode():
        yield torch.empty(3, 4, dtype=request.param, device="cuda")
    torch.set_autocast_enabled("cuda", False)
    torch.set_autocast_dtype("cuda", before)


def dtypes(result):
    return [y.dtype for y in (result if isinstance(result, tuple) else (result,))]


def test_fused_steps_widen_where_pytorchs_do(x):
    assert (1 / x).dtype == torch.float32
    ours = {name: dtypes(sw.fuse(function)(x)) for name, function in EXPRESSIONS.items()}
    assert ours == {name: dtypes(function(x)) for name, function in EXPRESSIONS.items()}


def test_accelerates_replacements_widen_where_pytorchs_functions_do(x):
    # Autocast leaves in-place calls alone, and the replacement of `F.softmax` takes what a mode passes it.
    replaced = {f: ours for f, ours in _REPLACEMENTS.items() if not ours.__name__.endswith("_") and f is not F.softmax}
    compared = set()
    for (function, ours), arguments in itertools.product(replaced.items(), [(x,), (x, x), (x, 1), (2, x)]):
        try:
            wanted = function(*arguments)
        except (TypeError, RuntimeError, AttributeError):
            continue
        if torch.is_tensor(wanted) and (torch.is_tensor(arguments[0]) or not function.__name__.startswith("__")):
            assert ours(*arguments).dtype == wanted.dtype, (function, arguments)
            compared.add(function)
    assert compared == set(replaced)


def test_binary_cross_entropy_is_refused_as_pytorchs_is(x):
    for function in (F.binary_cross_entropy, sw.fuse(F.binary_cross_entropy)):
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            function(x, x)


def test_the_drop_ins_widen_where_pytorchs_do(x):
    for name, arguments in {"rms_norm": [(4,)], "layer_norm": [(4,)], "log_softmax": [0], "cross_entropy": [x]}.items():
        assert getattr(sw, name)(x, *arguments).dtype == getattr(F, name)(x, *arguments).dtype
