"""Many embedding tables, trained by an optimizer that runs inside their backward reduction."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from opgen import api, ops
from opgen.op import op_of
from opgen.runtime import faults
from opgen.torch.batches import Bags, Batch, joined, lengthened, packed
from opgen.torch.collection_optimizer import CollectionOptimizer, Pass
from opgen.torch.row_optimizers import check_acts_row_by_row
from opgen.torch.sharding import Sharding, own_part
from opgen.torch.stacks import Stack, column_order, keeping_dtype

_count_step = api.load(Path(__file__).with_name("count_step.yaml"))


def _checked(like: Tensor) -> Tensor:
    if like.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"a collection's tables are float16, bfloat16 or float32, not {like.dtype}")
    return like


def _accumulates(leaf: Any) -> bool:
    """False under `torch.autograd.grad`, whose gradients are not meant for the next step."""
    try:
        torch._C._will_engine_execute_node(leaf)
    except RuntimeError as error:
        return "autograd.grad" not in str(error)
    return True


class _Pooling(torch.autograd.Function):
    """Keeps `dy` for the step. A table's gradient is never made, so there is nothing to give back."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, collection: "EmbeddingBagCollection", bags: Sequence[Bags]) -> Tensor:
        pooled, ctx.made = collection._pool(bags)
        ctx.optimizer = collection.optimizer
        return pooled

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, None, None]:
        if _accumulates(ctx.next_functions[0][0]):
            ctx.optimizer.keep(ctx.made, dy)
        return None, None, None


class EmbeddingBagCollection(nn.Module):
    """Embedding bags over tables of any sizes and widths, with an optimizer of their own.

    Args:
        tables: the number of rows and the width of each.
        optimizer: an op with a `rows` input. `settings` are its scalars, such as `lr`.
        process_group: the ranks to spread the rows over. By default all, once `torch.distributed` is set up.
            With False, this process keeps whole tables of its own.
    """

    def __init__(
        self,
        tables: Sequence[tuple[int, int]],
        optimizer: Callable[..., Any] = ops.sgd,
        *,
        mode: Literal["sum", "mean"] = "sum",
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
        process_group: dist.ProcessGroup | Literal[False] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if not tables or not all(len(each) == 2 and min(each) > 0 for each in tables):
            raise ValueError("tables must be pairs of a number of rows and a width, both above 0")
        if mode not in ("sum", "mean"):
            raise ValueError(f"mode must be 'sum' or 'mean', not {mode!r}")
        self.tables, self._step, spec = [tuple(each) for each in tables], optimizer, op_of(optimizer).spec
        is_sharded = process_group is not False and dist.is_available() and dist.is_initialized()
        self._sharding = sharding = Sharding(process_group or None) if is_sharded else None
        self._like = _checked(torch.empty((), dtype=dtype, device=device))
        self._stacks = []
        for width in dict.fromkeys(width for _, width in tables):
            sizes = {number: rows for number, (rows, own) in enumerate(tables) if own == width}
            held = {number: sharding.own_rows(rows) if sharding else range(rows) for number, rows in sizes.items()}
            self._stacks.append(Stack(sizes, held, width, spec, self._like, mode, is_sharded))
        check_acts_row_by_row(spec)
        self._order_columns()
        self.steps = torch.zeros((), dtype=torch.int64, device=device)
        self._steps, self._errors_seen = 0, faults.state.errors_taken
        # Stands for the tables among a model's parameters: autograd needs one, and freezing it freezes them.
        self.anchor = nn.Parameter(torch.zeros(1, device=device))
        own = (spec.rows_input, "step", *self._stacks[0].arrays)
        defaults = {each.name: each.python_default for each in spec.parameters if each.name not in own}
        missing = [each.name for each in spec.parameters if each.required and each.name not in (*own, *settings)]
        if missing or settings.keys() - defaults.keys():
            raise TypeError(
                f"the settings of {spec.name} are {', '.join(defaults)}; got {', '.join(settings) or 'none'}"
            )
        if tensors := [name for name, value in settings.items() if isinstance(value, Tensor)]:
            raise TypeError(f"{tensors[0]} must be a number, not a tensor")
        self._counts_steps = "step" in op_of(optimizer).names
        self.optimizer = CollectionOptimizer(self, defaults | settings)
        self.reset_parameters()

    @property
    def weights(self) -> tuple[Tensor, ...]:
        """Each table, as a view that may be written to. When sharded, this rank's rows of it."""
        return tuple(next(iter(self._arrays_of(table).values())).detach() for table in range(len(self.tables)))

    def reset_parameters(self) -> None:
        """Draws the tables from the standard normal distribution, as `nn.EmbeddingBag` does, and starts afresh."""
        self.optimizer.zero_grad()
        self.steps.zero_()
        self._steps = 0
        if self._like.is_meta:
            return
        # Ranks are often seeded alike, and their shards must still differ.
        seed = int(torch.randint(2**62, (), device="cpu")) + (self._sharding.rank if self._sharding else 0)
        generator = torch.Generator(self._like.device).manual_seed(seed)
        for stack in self._stacks:
            for array in stack.arrays.values():
                array.normal_(generator=generator) if array is stack.weight else array.zero_()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, bags: Sequence[Bags]) -> Tensor:
        """Takes each table's bags, and gives their pooled rows side by side."""
        return _Pooling.apply(self.anchor, self, bags)  # type: ignore[no-any-return]

    def _packed(self, bags: Sequence[Bags]) -> list[Batch]:
        if isinstance(bags, Mapping):
            raise TypeError("bags must be a list, in the order of the tables")
        if len(bags) != len(self.tables):
            raise ValueError(f"there are {len(self.tables)} tables, but bags for {len(bags)}")
        batches = [packed(bags, stack.tables) for stack in self._stacks]
        if any(each.bags != batches[0].bags for each in batches):
            raise ValueError("every table needs the same number of bags")
        if any(each.indices.device != self._like.device for each in batches):
            raise ValueError(f"the tables are on {self._like.device}, so their indices and offsets must be too")
        return batches

    def _pool(self, bags: Sequence[Bags]) -> tuple[Tensor, Pass]:
        if torch.compiler.is_exporting() or (self._like.is_cuda and torch.cuda.is_current_stream_capturing()):
            raise RuntimeError(
                "a collection cannot be exported or captured; put its `weights` in `EmbeddingBag` modules"
            )
        if self._sharding:
            results, made = self._pool_sharded(bags, self._sharding)
        else:
            made = Pass(self._packed(bags), [], faults.state.errors_taken if faults.state.deferring else None)
            results = [self._pool_stack(*pair, self._like) for pair in zip(self._stacks, made.batches, strict=True)]
        pooled = results[0] if len(results) == 1 else torch.cat(results, 1)
        return pooled if self._order is None else ops.gather(pooled, self._order, axis=1), made

    def _pool_stack(self, stack: Stack, batch: Batch, like: Tensor) -> Tensor:
        try:
            pooled = stack.pooled(batch, like)
            if self._sharding:
                faults.synchronize()
        except (IndexError, ValueError):
            stack.explain(batch)
            raise
        return pooled

    def _pool_sharded(self, bags: Sequence[Bags], sharding: Sharding) -> tuple[list[Tensor], Pass]:
        def pack() -> tuple[list[Batch], Any]:
            # An error from before would otherwise stop this rank alone.
            faults.synchronize()
            own = self._packed(bags)
            return own, (own[0].bags, [(each.counts, each.weights is not None) for each in own], self.tables)

        own, heard = sharding.agreed(pack)
        if any(tables != self.tables for _, _, tables in heard):
            raise ValueError("the ranks disagree on the sizes of the tables")
        made = Pass([], [count for count, _, _ in heard], None)
        results = []
        for number, stack in enumerate(self._stacks):
            counts, weighted = zip(*(told[number] for _, told, _ in heard), strict=True)
            made.batches.append(sharding.all_batches(own[number], max(made.bags_by_rank), counts, any(weighted)))
            total = sharding.own_sum(self._pool_stack(stack, made.batches[-1], self._like.float()))
            # Detached, since autograd forbids changing in place a view that a function of ours gives.
            results.append(total[: made.bags_by_rank[sharding.rank]].to(self._like.dtype).detach())
        return results, made

    def _by_stack(self, dy: Tensor) -> list[Tensor]:
        if self._order_back is not None:
            dy = ops.gather(dy, self._order_back, axis=1)
        widths = [len(stack.tables) * stack.width for stack in self._stacks]
        return list(dy.split(widths, 1)) if len(widths) > 1 else [dy]

    def _gradients(self, passes: Sequence[Pass], dys: list[Tensor]) -> list[Tensor]:
        """Of each pass, and when sharded of each rank in it."""
        if any(made.errors_before not in (None, faults.state.errors_taken) for made in passes):
            raise RuntimeError("a deferred check has failed since the forward pass, so this step is dropped")
        if sharding := self._sharding:
            return [
                part for made, dy in zip(passes, dys, strict=True) for part in sharding.gathered(dy, made.bags_by_rank)
            ]
        return dys

    def _update(self, passes: Sequence[Pass], gradients: list[Tensor], scale: float, settings: dict[str, Any]) -> None:
        # The mean over the ranks, as DDP takes it.
        scale /= self._sharding.ranks if self._sharding else 1
        number = self._confirmed_steps() + 1
        # A new value costs a call some time, so the seed stays 0 where nothing is likely to use it.
        if settings.get("seed") or ("seed" in settings and self._like.dtype is not torch.float32):
            settings["seed"] = ((settings["seed"] or 0) * 2**32 + number) % 2**63
        step = functools.partial(self._step, **settings, **({"step": number} if self._counts_steps else {}))
        bags = max(each.shape[0] for each in gradients)
        parts = zip(*(self._by_stack(lengthened(each, bags)) for each in gradients), strict=True)
        for at, (stack, dys) in enumerate(zip(self._stacks, parts, strict=True)):
            batch, dy = joined([made.batches[at] for made in passes]), torch.cat(dys, 1) if len(dys) > 1 else dys[0]
            dy = dy if dy.dtype is self._like.dtype else dy.to(self._like.dtype)
            stack.update(batch, dy, self._like, None if scale == 1 else scale, step)
        _count_step(self.steps)
        self._steps = number

    def _confirmed_steps(self) -> int:
        """After a deferred error, only the device knows how many of the queued steps took."""
        if self._errors_seen != faults.state.errors_taken:
            self._steps, self._errors_seen = int(self.steps), faults.state.errors_taken
        return self._steps

    def _stack_of(self, table: int) -> Stack:
        return next(stack for stack in self._stacks if table in stack.sizes)

    def _arrays_of(self, table: int) -> dict[str, Tensor]:
        return self._stack_of(table).arrays_of(table)

    def __getattr__(self, name: str) -> Any:
        """PyTorch's checkpoint helpers follow the keys of `state_dict` as attributes."""
        if name.isdigit() and int(name) < len(self.tables):
            return types.SimpleNamespace(**self._arrays_of(int(name)))
        return super().__getattr__(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._like = _checked(fn(self._like))
        for stack in self._stacks:
            stack.convert(fn)
        self.steps = keeping_dtype(fn, self.steps)
        self._order_columns()
        super()._apply(functools.partial(keeping_dtype, fn))  # type: ignore[no-untyped-call]
        self.optimizer.param_groups[0]["params"] = [self.anchor]
        return self

    def _order_columns(self) -> None:
        order = column_order(self._stacks)
        self._order = torch.tensor(order, device=self._like.device) if order != sorted(order) else None
        self._order_back = None if self._order is None else self._order.argsort()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for table, (rows, _) in enumerate(self.tables):
            for name, array in self._arrays_of(table).items():
                destination[f"{prefix}{table}.{name}"] = self._sharding.whole(array, rows) if self._sharding else array
        destination[f"{prefix}steps"] = self.steps

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own: dict[str, Any] = {}
        self._save_to_state_dict(own, prefix, False)
        missing_keys += [key for key in own if key not in state_dict]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in own]
        if wrong := [key for key in own if key in state_dict and state_dict[key].shape != own[key].shape]:
            error_msgs += [f"{key} has shape {state_dict[key].shape}, but must have {own[key].shape}" for key in wrong]
            return
        copies = []
        for table in range(len(self.tables)):
            for name, array in self._arrays_of(table).items():
                if (stored := state_dict.get(key := f"{prefix}{table}.{name}")) is None:
                    continue
                if (part := own_part(stored, self._stack_of(table).held[table], self._sharding)) is None:
                    error_msgs.append(f"{key} is another rank's shard; use `torch.distributed.checkpoint`")
                    return
                copies.append((array, part))
        for array, part in (*copies, (self.steps, state_dict.get(f"{prefix}steps", self.steps))):
            array.copy_(part.detach())
        self._steps = int(self.steps)
        self.optimizer.zero_grad()

    def extra_repr(self) -> str:
        return f"{self.tables}, {self._step.__name__}"
