import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opgen.torch
from opgen import ops

INDICES = torch.tensor([[1, 4, 1], [0, 1, 5]])


def compare(device, name, options, *arguments):
    theirs = getattr(nn, name)(7, 4, **options, device=device)
    ours = getattr(opgen.torch, name)(7, 4, **options, device=device)
    ours.load_state_dict(theirs.state_dict())
    results = []
    for module in (ours, theirs):
        tensors = [None if each is None else each.clone().to(device) for each in arguments]
        floats = [each.requires_grad_() for each in tensors if each is not None and each.is_floating_point()]
        y = module(*tensors)
        y.mul_(2).square().sum().backward()
        gradient = module.weight.grad
        results.append((y, module.weight, gradient.is_sparse, gradient.to_dense(), [each.grad for each in floats]))
    assert_close(*results)


OPTIONS = [
    {},
    {"padding_idx": -6},
    {"max_norm": 0.5, "norm_type": 1},
    {"sparse": True},
    {"sparse": True, "padding_idx": 1},
]


@pytest.mark.parametrize("options", [*OPTIONS, {"scale_grad_by_freq": True}], ids=str)
def test_embedding_is_a_drop_in(device, options):
    compare(device, "Embedding", options, INDICES)


@pytest.mark.parametrize("options", [*OPTIONS, {"mode": "max"}, {"include_last_offset": True}], ids=str)
def test_embedding_bag_is_a_drop_in(device, options):
    compare(device, "EmbeddingBag", options, INDICES)
    compare(device, "EmbeddingBag", options, INDICES.ravel(), torch.tensor([0, 2, 2, 6]))


@pytest.mark.parametrize("sparse", [False, True])
def test_per_sample_weights_get_their_gradient(device, sparse):
    compare(device, "EmbeddingBag", {"mode": "sum", "sparse": sparse}, INDICES, None, torch.rand(2, 3))


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_constructors_are_pytorchs(name):
    ours = getattr(opgen.torch, name)
    assert inspect.signature(ours) == inspect.signature(getattr(nn, name))
    module = ours.from_pretrained(torch.eye(7))
    assert type(module) is ours
    assert not module(INDICES).requires_grad


def test_sparse_gradients_suit_sparse_optimizers():
    module = opgen.torch.Embedding(7, 4, sparse=True)
    before = module.weight.detach().clone()
    module(INDICES).sum().backward()
    torch.optim.SparseAdam(module.parameters()).step()
    assert (module.weight != before).all(1).nonzero().ravel().tolist() == [0, 1, 4, 5]


def test_a_bad_index_leaves_a_table_with_max_norm_unchanged(device):
    module = opgen.torch.Embedding(7, 4, max_norm=0.01, device=device)
    before = module.weight.detach().clone()
    with pytest.raises(IndexError):
        module(torch.tensor([1, 7], device=device))
    assert torch.equal(module.weight, before)


class Scaled(nn.Embedding):
    def forward(self, input):
        return super().forward(input) * 2


class Named(nn.Embedding):
    def extra_repr(self):
        return "named"


def test_accelerate_keeps_ties_and_leaves_other_forwards_alone():
    model = nn.ModuleDict({"plain": nn.Embedding(7, 4), "bag": nn.EmbeddingBag(7, 4), "scaled": Scaled(7, 4)})
    model.update({"named": Named(7, 4), "head": nn.Linear(4, 7, bias=False)})
    model["head"].weight = model["plain"].weight
    original, parameters = copy.deepcopy(model), list(model.parameters())
    assert opgen.torch.accelerate(opgen.torch.accelerate(model)) is model
    assert [type(model[name]) for name in ("plain", "bag", "scaled")] == [
        opgen.torch.Embedding,
        opgen.torch.EmbeddingBag,
        Scaled,
    ]
    assert all(after is before for after, before in zip(model.parameters(), parameters, strict=True))
    assert model["head"].weight is model["plain"].weight
    restored = pickle.loads(pickle.dumps(model))
    assert isinstance(restored["named"], Named)
    assert isinstance(restored["named"], opgen.torch.Embedding)
    for name in ("plain", "bag", "scaled", "named"):
        assert_close(restored[name](INDICES), original[name](INDICES))


def as_module(kind, weight, **options):
    module = kind(*weight.shape, **options)
    del module.weight
    module.weight = weight
    return module


def embedding(weight, indices, **options):
    return as_module(opgen.torch.Embedding, weight, **options)(indices)


def embedding_bag(weight, indices, offsets=None, per_sample_weights=None, **options):
    return as_module(opgen.torch.EmbeddingBag, weight, **options)(indices, offsets, per_sample_weights)


def index_select(x, dim, index):
    # PyTorch treats a single number as a list of one.
    return ops.gather(x, index.reshape(-1), axis=dim) if x.ndim else ops.gather(x[None], index).reshape(())


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("nn.functional.embedding", embedding),
        ("nn.functional.embedding_bag", embedding_bag),
        ("index_select", index_select),
    ],
)
def test_pytorchs_own_samples(device, name, ours):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (each for each in op_db if each.name == name)
    samples = list(info.sample_inputs(device, torch.float64, requires_grad=True))
    assert samples
    for sample in samples:
        results = []
        for function in (ours, info.op):
            first = sample.input.detach().clone().requires_grad_()
            floats = [first, *(each for each in sample.kwargs.values() if getattr(each, "requires_grad", False))]
            y = function(first * 1, *sample.args, **sample.kwargs) if "max_norm" in sample.kwargs else None
            y = function(first, *sample.args, **sample.kwargs) if y is None else y
            gradients = [each.to_dense() for each in torch.autograd.grad(y.square().sum(), floats)]
            # PyTorch's bags count frequencies wrongly; test_embedding_bag.py has the right values.
            is_wrong = name.endswith("bag") and sample.kwargs.get("scale_grad_by_freq")
            results.append((y, gradients[1:] if is_wrong else gradients))
        assert_close(*results, msg=lambda message, sample=sample: f"{message}\n{sample}")


@pytest.mark.download
def test_a_pretrained_language_model_is_unchanged():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokens = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(
        "to be, or not to be", return_tensors="pt"
    )

    def logits_and_gradients():
        output = model(**tokens, labels=tokens["input_ids"])
        return output.logits, torch.autograd.grad(output.loss, list(model.parameters()))

    before = logits_and_gradients()
    opgen.torch.accelerate(model)
    assert sum(isinstance(module, opgen.torch.Embedding) for module in model.modules()) == 2
    assert model.lm_head.weight is model.transformer.wte.weight
    after = logits_and_gradients()
    assert torch.equal(after[0], before[0])
    assert_close(after[1], before[1])


def test_a_refused_call_renormalises_nothing(device):
    module = opgen.torch.Embedding.from_pretrained(torch.full((4, 2), 9.0, device=device), max_norm=1)
    with pytest.raises(IndexError), opgen.deferred_checks():
        module(torch.tensor([0, 9], device=device))
    assert (module.weight == 9).all()


def test_an_accelerated_embedding_still_takes_jagged_tensors(device):
    rows = [torch.tensor(each, device=device) for each in ([1, 2], [3])]
    module = opgen.torch.accelerate(nn.Embedding(9, 3, device=device))
    found = module(torch.nested.nested_tensor(rows, layout=torch.jagged))
    assert torch.equal(found.values(), module.weight[1:4])
