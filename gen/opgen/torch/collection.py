"""Many embedding tables, trained by an optimizer that runs inside their backward reduction."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from opgen import api, ops
from opgen.op import op_of
from opgen.runtime import faults
from opgen.torch.batches import Bags, Batch, joined, lengthened, packed
from opgen.torch.sharding import Sharding, own_part
from opgen.torch.stacks import Stack, column_order

_count_step = api.load(Path(__file__).with_name("count_step.yaml"))


class _Pass(NamedTuple):
    """A forward pass, as the step needs it."""

    batches: list[Batch]  # by stack
    bags_by_rank: list[int]
    errors_before: int | None  # how many this thread had met, if the pass's own checks may still be to come


class _Pooling(torch.autograd.Function):
    """Keeps `dy` for the step. A table's gradient is never made, so there is nothing to give back."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, collection: "EmbeddingBagCollection", bags: Sequence[Bags]) -> Tensor:
        pooled, ctx.made = collection._pool(bags)
        ctx.waiting = collection.optimizer.waiting
        return pooled

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, None, None]:
        ctx.waiting.append((ctx.made, dy, dy._version))
        return None, None, None


class CollectionOptimizer(torch.optim.Optimizer):
    """Its one parameter group holds the scalars of the optimizer's spec, so schedulers work on it."""

    # Makes a `GradScaler` announce itself, where it would otherwise fail without saying why.
    _step_supports_amp_scaling = True

    def __init__(self, collection: "EmbeddingBagCollection", settings: dict[str, Any]) -> None:
        super().__init__([collection._anchor], settings)
        self.collection, self.setting_names = collection, tuple(settings)
        self.waiting: list[tuple[_Pass, Tensor, int]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "collection": self.collection,
            "setting_names": self.setting_names,
            "waiting": [],
        }

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.waiting.clear()

    def step(self, closure: Callable[[], Any] | None = None, *, loss_scale: float | None = None) -> Any:
        """Applies, as one gradient, all backward passes since the last step.

        With `loss_scale` the gradient is divided by it, and a step whose gradient is not finite is skipped.
        """
        if vars(self).pop("found_inf", None) is not None:
            raise RuntimeError(
                "a GradScaler cannot see a collection's gradient; before `scaler.update()`, call "
                "`collection.optimizer.step(loss_scale=scaler.get_scale())` in place of `scaler.step`"
            )
        with torch.enable_grad():
            loss = closure() if closure else None
        passes = [(made, dy.detach()) for made, dy, _ in self.waiting]
        is_changed = any(dy._version != version for _, dy, version in self.waiting)
        self.waiting.clear()
        if is_changed:
            raise RuntimeError("the gradient of a collection's result was changed in place before the step")
        if passes:
            group = self.param_groups[0]
            self.collection._apply_gradients(passes, {name: group[name] for name in self.setting_names}, loss_scale)
        return loss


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
        if mode not in ("sum", "mean") or dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise ValueError("mode must be 'sum' or 'mean', and dtype float16, bfloat16 or float32")
        self.tables, self._step, spec = [tuple(each) for each in tables], optimizer, op_of(optimizer).spec
        is_sharded = process_group is not False and dist.is_available() and dist.is_initialized()
        self._sharding = sharding = Sharding(process_group or None) if is_sharded else None
        self._like = torch.empty((), dtype=dtype, device=device)
        self._stacks = []
        for width in dict.fromkeys(width for _, width in tables):
            sizes = {number: rows for number, (rows, own) in enumerate(tables) if own == width}
            held = {number: sharding.own_rows(rows) if sharding else range(rows) for number, rows in sizes.items()}
            self._stacks.append(Stack(sizes, held, width, spec, self._like, mode=mode, sharded=is_sharded))
        order = column_order(self._stacks)
        self._order = torch.tensor(order, device=device) if order != sorted(order) else None
        self._steps_taken = torch.zeros((), dtype=torch.int64, device=device)
        self._steps, self._errors_seen = 0, faults.state.errors_taken
        # Autograd calls a backward function only on its way to something that requires a gradient.
        self._anchor = torch.empty(0, requires_grad=True)
        own = (spec.rows_input, "step", *self._stacks[0].arrays)
        defaults = {each.name: each.python_default for each in spec.parameters if each.name not in own}
        missing = [each.name for each in spec.parameters if each.required and each.name not in (*own, *settings)]
        if missing or settings.keys() - defaults.keys():
            raise TypeError(
                f"the settings of {spec.name} are {', '.join(defaults)}; got {', '.join(settings) or 'none'}"
            )
        self._counts_steps = "step" in op_of(optimizer).names
        self.optimizer = CollectionOptimizer(self, defaults | settings)
        self.reset_parameters()

    @property
    def weights(self) -> list[Tensor]:
        """Each table, as a view that may be written to. When sharded, this rank's rows of it."""
        return [next(iter(self._arrays_of(table).values())) for table in range(len(self.tables))]

    def reset_parameters(self) -> None:
        """Draws the tables from the standard normal distribution, as `nn.EmbeddingBag` does."""
        # Ranks are often seeded alike, and their shards must still differ.
        seed = int(torch.randint(2**62, (), device="cpu")) + (self._sharding.rank if self._sharding else 0)
        generator = torch.Generator(self._like.device).manual_seed(seed)
        for stack in self._stacks:
            for array in stack.arrays.values():
                array.normal_(generator=generator) if array is stack.weight else array.zero_()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, bags: Sequence[Bags]) -> Tensor:
        """Takes each table's bags, and gives their pooled rows side by side."""
        return _Pooling.apply(self._anchor, self, bags)  # type: ignore[no-any-return, no-untyped-call]

    def _packed(self, bags: Sequence[Bags]) -> list[Batch]:
        if len(bags) != len(self.tables):
            raise ValueError(f"there are {len(self.tables)} tables, but bags for {len(bags)}")
        batches = [packed(bags, stack.tables) for stack in self._stacks]
        if len({(each.offsets.shape[1], each.offsets.device, each.indices.device) for each in batches}) > 1:
            raise ValueError("every table needs the same number of bags, on one device")
        if not batches[0].indices.device == batches[0].offsets.device == self._like.device:
            raise ValueError(f"the tables are on {self._like.device}, so their indices and offsets must be too")
        return batches

    def _pool(self, bags: Sequence[Bags]) -> tuple[Tensor, _Pass]:
        if self._like.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a collection cannot be captured in a CUDA graph, since it counts steps on the host")
        if self._sharding:
            results, made = self._pool_sharded(bags, self._sharding)
        else:
            made = _Pass(self._packed(bags), [], faults.state.errors_taken if faults.state.deferring else None)
            results = [self._pool_stack(*pair, self._like) for pair in zip(self._stacks, made.batches, strict=True)]
        pooled = results[0].flatten(1) if len(results) == 1 else torch.cat([each.flatten(1) for each in results], 1)
        # Detached, since autograd forbids changing in place a view that a function of ours gives.
        return pooled.detach() if self._order is None else ops.gather(pooled, self._order, axis=1), made

    def _pool_stack(self, stack: Stack, batch: Batch, like: Tensor) -> Tensor:
        try:
            pooled = stack.pooled(batch, like)
            if self._sharding:
                faults.synchronize()
        except (IndexError, ValueError):
            stack.explain(batch)
            raise
        return pooled

    def _pool_sharded(self, bags: Sequence[Bags], sharding: Sharding) -> tuple[list[Tensor], _Pass]:
        def pack() -> tuple[list[Batch], Any]:
            # An error from before would otherwise stop this rank alone.
            faults.synchronize()
            own = self._packed(bags)
            return own, (own[0].offsets.shape[1], [(each.counts, each.weights is not None) for each in own])

        own, heard = sharding.agreed(pack)
        made = _Pass([], [count for count, _ in heard], None)
        results = []
        for number, stack in enumerate(self._stacks):
            counts, weighted = zip(*(told[number] for _, told in heard), strict=True)
            made.batches.append(sharding.all_batches(own[number], max(made.bags_by_rank), counts, any(weighted)))
            total = sharding.own_sum(self._pool_stack(stack, made.batches[-1], self._like.float()))
            results.append(total[: made.bags_by_rank[sharding.rank]].to(self._like.dtype))
        return results, made

    def _by_stack(self, dy: Tensor) -> list[Tensor]:
        if self._order is not None:
            dy = ops.gather(dy, self._order.argsort(), axis=1)
        shapes = [(len(stack.tables), stack.width) for stack in self._stacks]
        parts = dy.split([tables * width for tables, width in shapes], 1) if len(shapes) > 1 else [dy]
        return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]

    def _apply_gradients(
        self, passes: Sequence[tuple[_Pass, Tensor]], settings: dict[str, Any], loss_scale: float | None
    ) -> None:
        if any(made.errors_before not in (None, faults.state.errors_taken) for made, _ in passes):
            raise RuntimeError("a deferred check has failed since the forward pass, so this step is dropped")
        sharding, gradients = self._sharding, []
        for made, dy in passes:
            gradients += sharding.gathered(dy, made.bags_by_rank) if sharding else [dy]
        if loss_scale is not None and not all(each.isfinite().all() for each in gradients):
            return
        # The mean over the ranks, as DDP takes it.
        scale = 1 / ((loss_scale or 1) * (sharding.ranks if sharding else 1))
        number = self._confirmed_steps() + 1
        # A new value costs a call some time, so the seed stays 0 where nothing is likely to use it.
        if settings.get("seed") or ("seed" in settings and self._like.dtype is not torch.float32):
            settings["seed"] = ((settings["seed"] or 0) * 2**32 + number) % 2**63
        step = functools.partial(self._step, **settings, **({"step": number} if self._counts_steps else {}))
        bags = max(map(len, gradients))
        parts = zip(*(self._by_stack(lengthened(each, bags)) for each in gradients), strict=True)
        for at, (stack, dys) in enumerate(zip(self._stacks, parts, strict=True)):
            batch, dy = joined([made.batches[at] for made, _ in passes]), torch.cat(dys, 1) if len(dys) > 1 else dys[0]
            stack.update(batch, dy, self._like, None if scale == 1 else scale, step)
        _count_step(self._steps_taken)
        self._steps = number

    def _confirmed_steps(self) -> int:
        """After a deferred error, only the device knows how many of the queued steps took."""
        if self._errors_seen != faults.state.errors_taken:
            self._steps, self._errors_seen = int(self._steps_taken), faults.state.errors_taken
        return self._steps

    def _stack_of(self, table: int) -> Stack:
        return next(stack for stack in self._stacks if table in stack.sizes)

    def _arrays_of(self, table: int) -> dict[str, Tensor]:
        return self._stack_of(table).arrays_of(table)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for stack in self._stacks:
            stack.convert(fn)
        self._like = fn(self._like)
        self._steps_taken = self._steps_taken.to(self._like.device)
        self._order = None if self._order is None else self._order.to(self._like.device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for table, (rows, _) in enumerate(self.tables):
            for name, array in self._arrays_of(table).items():
                destination[f"{prefix}{table}.{name}"] = self._sharding.whole(array, rows) if self._sharding else array
        destination[f"{prefix}steps"] = self._steps_taken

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
        with torch.no_grad():
            for table in range(len(self.tables)):
                for name, array in self._arrays_of(table).items():
                    if (stored := state_dict.get(f"{prefix}{table}.{name}")) is not None:
                        array.copy_(own_part(stored, self._stack_of(table).held[table]))
            self._steps = int(self._steps_taken.copy_(state_dict.get(f"{prefix}steps", self._steps_taken)))

    def extra_repr(self) -> str:
        return f"{self.tables}, {self._step.__name__}"
