"""`EmbeddingBagCollection`, in one process and sharded over several."""

import contextlib
import copy
import cProfile
import io

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import opgen
from helpers import run_python
from opgen import ops
from opgen.torch import EmbeddingBagCollection
from torch_helpers import TABLES, random_bags

PEERS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "lazy_adam": torch.optim.SparseAdam}


def loss_of(pooled):
    return (pooled * torch.arange(pooled.numel(), device=pooled.device).view(pooled.shape).cos()).sin().sum()


def train(collection, steps, device):
    for step in steps:
        loss_of(collection(random_bags(step, 6, device))).backward()
        collection.optimizer.step()


def assert_same_state(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_gradients_that_are_only_looked_at_do_not_train_the_tables(device):
    collection = EmbeddingBagCollection(TABLES, lr=0.1).to(device)
    before, bags = copy.deepcopy(collection.state_dict()), random_bags(0, 6, device)
    torch.autograd.grad(collection(bags).sum(), list(collection.parameters()), allow_unused=True)
    collection.optimizer.step()
    assert_same_state(collection.state_dict(), before)
    collection(bags).sum().backward(inputs=list(collection.parameters()))
    collection.optimizer.step()
    assert collection.steps == 1


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("name", PEERS)
def test_training_matches_pytorch_with_a_schedule_and_accumulation(device, name):
    torch.manual_seed(0)
    mode = "mean" if name == "adagrad" else "sum"
    collection = EmbeddingBagCollection(TABLES, getattr(ops, name), mode=mode, lr=0.01).to(device)
    tables = [each.double().requires_grad_() for each in collection.weights]
    optimizers = collection.optimizer, PEERS[name](tables, lr=0.01)
    schedules = [torch.optim.lr_scheduler.StepLR(each, 20, 0.5) for each in optimizers]

    def plain(bags):
        pairs = zip(tables, bags, strict=True)
        return torch.cat(
            [F.embedding_bag(at, table, offsets, mode=mode, sparse=True) for table, (at, offsets) in pairs], 1
        )

    for step in range(100):
        for model, optimizer, schedule in zip((collection, plain), optimizers, schedules, strict=True):
            optimizer.zero_grad()
            loss_of(model(random_bags(step, 6, device))).backward()
            if step % 10 == 0:
                # Called twice before one backward pass, and with batches of other sizes.
                sum(loss_of(model(random_bags(step + bags, bags, device))) for bags in (3, 8)).backward()
            optimizer.step()
            schedule.step()
    torch.testing.assert_close(collection.weights, tuple(each.float() for each in tables), rtol=1e-4, atol=1e-4)


def test_two_dimensional_indices_and_sample_weights(device):
    collection = EmbeddingBagCollection([(9, 4), (5, 4)], device=device)
    first, second = torch.randint(9, (3, 2), device=device), torch.randint(5, (3, 4), device=device, dtype=torch.int32)
    scales = torch.randn(3, 4, device=device)
    a, b = collection.weights
    expected = torch.cat([a[first].sum(1), (b[second] * scales[..., None]).sum(1)], 1)
    torch.testing.assert_close(collection([first, (second, None, scales)]).relu_(), expected.relu())


@pytest.mark.parametrize("length", [1, 3])
def test_bags_of_one_length_train_as_those_with_offsets(device, length):
    first = EmbeddingBagCollection(TABLES, ops.rowwise_adagrad, mode="mean", device=device)
    second = copy.deepcopy(first)
    for passes in (1, 2):
        for bags in range(5, 5 + passes):
            indices = [torch.randint(rows, (bags, length), device=device) for rows, _ in TABLES]
            loss_of(first(indices)).backward()
            loss_of(second([(at.view(-1), torch.arange(bags, device=device) * length) for at in indices])).backward()
        first.optimizer.step(), second.optimizer.step()
    torch.testing.assert_close(first.state_dict(), second.state_dict())
    with pytest.raises(IndexError, match="table 2: indices"):
        first([torch.full((2, length), 2, device=device)] * len(TABLES))


def test_launches_do_not_grow_with_the_number_of_tables():
    def launches(count):
        collection = EmbeddingBagCollection([(5 + each, (4, 6)[each % 2]) for each in range(count)])
        with cProfile.Profile() as profile:
            collection([torch.zeros(3, 2, dtype=torch.long)] * count).sum().backward()
            collection.optimizer.step()
        return sum(each.callcount for each in profile.getstats() if getattr(each.code, "co_name", "") == "launch")

    assert launches(4) == launches(60) > 0


@pytest.mark.parametrize(("name", "dtype"), [("lazy_adam", torch.float16), ("rowwise_adagrad", torch.bfloat16)])
def test_training_resumes_exactly(device, name, dtype):
    def new(**settings):
        return EmbeddingBagCollection(TABLES, getattr(ops, name), dtype=dtype, device=device, **settings)

    first, second, file = new(lr=0.03, seed=5), new(), io.BytesIO()
    train(first, range(3), device)
    torch.save([first.state_dict(), first.optimizer.state_dict()], file)
    third = copy.deepcopy(first)
    file.seek(0)
    for each, stored in zip((second, second.optimizer), torch.load(file), strict=True):
        each.load_state_dict(stored)
    for each in (first, second, third):
        train(each, range(3, 6), device)
    assert_same_state(first.state_dict(), second.state_dict())
    assert_same_state(first.state_dict(), third.state_dict())
    assert {value.dtype for key, value in first.state_dict().items() if key[2:] in ("m", "accum")} == {torch.float32}


@pytest.mark.parametrize("checks", [contextlib.nullcontext, opgen.deferred_checks])
def test_a_step_with_a_bad_index_changes_nothing(device, checks):
    collection = EmbeddingBagCollection(TABLES, ops.lazy_adam, device=device)
    twin = copy.deepcopy(collection)
    bags = random_bags(0, 6, device)
    # Within the rows of the table that is stored after this one.
    bags[1][0][0] = TABLES[1][0]
    with pytest.raises(IndexError, match=r"indices\[\d+\] is 7, out of range for size 7"), checks():
        loss_of(collection(bags)).backward()
        collection.optimizer.step()
    assert_same_state(collection.state_dict(), twin.state_dict())
    for each in (collection, twin):
        train(each, range(2), device)
    assert_same_state(collection.state_dict(), twin.state_dict())


def test_errors_name_their_table():
    collection, bags = EmbeddingBagCollection(TABLES), random_bags(0, 6, "cpu")
    bags[2][1][0] = 1
    with pytest.raises(ValueError, match=r"table 2: offsets\[0\] is 1"):
        collection(bags)
    with pytest.raises(ValueError, match="same number of bags"):
        collection([*random_bags(0, 6, "cpu")[:-1], random_bags(0, 5, "cpu")[-1]])
    with pytest.raises(TypeError, match="settings of sgd are lr, seed"):
        EmbeddingBagCollection(TABLES, momentum=0.9)


def test_loss_scaling_gives_the_unscaled_step_or_is_refused(device):
    collection = EmbeddingBagCollection(TABLES, ops.adagrad, device=device)
    twin, scaler = copy.deepcopy(collection), torch.amp.GradScaler(device)
    scaler.scale(loss_of(collection(random_bags(0, 6, device)))).backward()
    with pytest.raises(RuntimeError, match="scaler=scaler"):
        scaler.step(collection.optimizer)
    collection.optimizer.step(scaler=scaler)
    scaler.update()
    scaler.scale(loss_of(collection(random_bags(1, 6, device))) * 1e35).backward()
    collection.optimizer.step(scaler=scaler)
    scaler.update()
    assert scaler.get_scale() == 2**15
    train(twin, [0], device)
    assert_same_state(collection.state_dict(), twin.state_dict())


def test_freezing_a_model_freezes_its_tables():
    model = torch.nn.Sequential(EmbeddingBagCollection(TABLES)).requires_grad_(False)
    assert not model(random_bags(0, 6, "cpu")).requires_grad


def test_loading_or_resetting_drops_waiting_gradients():
    collection = EmbeddingBagCollection(TABLES, ops.lazy_adam)
    stored = copy.deepcopy(get_model_state_dict(collection))
    train(collection, [0], "cpu")
    for restore in (lambda: collection.load_state_dict(stored), collection.reset_parameters):
        (loss_of(collection(random_bags(0, 6, "cpu"))) * torch.nan).backward()
        restore()
        collection.optimizer.step()
        assert collection.steps == 0 and all(each.isfinite().all() for each in collection.weights)


def test_a_collection_may_start_on_the_meta_device_and_change_its_dtype(device):
    collection = EmbeddingBagCollection(TABLES, ops.adagrad, device="meta").to_empty(device=device).half()
    twin = EmbeddingBagCollection(TABLES, ops.adagrad, device=device, dtype=torch.float16)
    collection.load_state_dict(twin.state_dict())
    for each in (collection, twin):
        train(each, range(2), device)
    assert_same_state(collection.state_dict(), twin.state_dict())
    with pytest.raises(TypeError, match="float64"):
        collection.double()


@pytest.mark.parametrize("change", ["g / V", "g / sum(g * g)", "where(arange(V)[:, None] == 0, 0, g)"])
def test_an_optimizer_that_looks_beyond_its_row_is_refused(define, change):
    text = "name: odd\ninputs:\n  w: T[V, D]\n  g: rows[V, D]\noutputs:\n  w: T[V, D]\ncompute: |\n  w -= "
    with pytest.raises(TypeError, match="depends on other rows"):
        EmbeddingBagCollection(TABLES, define(text + change))


def test_export_is_refused_and_leaves_no_trace():
    collection, bags = EmbeddingBagCollection(TABLES), random_bags(77, 6, "cpu")
    with pytest.raises(RuntimeError, match="cannot be exported"):
        torch.export.export(collection, (bags,))
    assert type(collection(bags)) is torch.Tensor


def test_sharded_training_on_two_and_then_three_ranks_equals_one_process(tmp_path):
    code = f"import sharded_training; sharded_training.main({str(tmp_path)!r}, 'cpu', [2, 3])"
    assert run_python(code).endswith("done\n")


def test_sharded_training_under_nccl(gpu, tmp_path):
    code = f"import sharded_training; sharded_training.main({str(tmp_path)!r}, 'cuda', [1])"
    assert run_python(code).endswith("done\n")
